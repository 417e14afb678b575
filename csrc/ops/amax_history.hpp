// The memory of a delayed scaling's history, as the host makes and reads it. Amaxes are the bits of float32 magnitudes.
#pragma once

#include <span>

#include "ops/context.hpp"

namespace mixprec::ops {

struct HistoryContents {
  std::vector<int32_t> amaxes;     // Oldest first.
  std::optional<int32_t> current;  // Of the open step.
};

// `stale_ratio` and `depth` are those of HistoryTail.
std::vector<int32_t> pack_history(const HistoryContents& contents, float stale_ratio, int depth);
HistoryContents unpack_history(std::span<int32_t> words);

// The history in a DeviceState, on the call's device, as it was so many steps ago.
AmaxHistory* history_of(OpContext& ctx, Handle state, int length, int steps_ago);

}  // namespace mixprec::ops
