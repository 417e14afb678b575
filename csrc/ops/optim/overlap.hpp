// Finds two views that share memory, among many, without comparing every pair.
#pragma once

#include <span>

#include "ops/context.hpp"

namespace mixprec::ops {

struct OverlapSearch {
  std::optional<std::pair<size_t, size_t>> pair;  // The indices of two views that share a byte.
  int64_t work = 0;                               // Spans sorted plus pairs compared. Tests bound it.
};

// The first `written_count` views are written. Two views that are only read may overlap.
OverlapSearch find_overlap(OpContext& ctx, std::span<const TensorView* const> views, size_t written_count);

}  // namespace mixprec::ops
