#include "ops/amax_history.hpp"

#include "numerics/amax_history.hpp"

namespace mixprec::ops {
namespace {

size_t bytes_before_earlier_steps(int length) {
  return sizeof(AmaxHistory) + length * sizeof(int32_t) + sizeof(HistoryTail);
}

}  // namespace

std::vector<int32_t> pack_history(const HistoryContents& contents, float stale_ratio, int depth) {
  const int length = contents.amaxes.size();
  std::vector<int32_t> words((bytes_before_earlier_steps(length) + depth * sizeof(AmaxHistory)) / sizeof(int32_t));
  auto* history = new (words.data())
      AmaxHistory{length, 0, std::ranges::max(contents.amaxes), contents.current.value_or(AmaxHistory::kNothing)};
  std::ranges::copy(contents.amaxes, history->ring());
  new (HistoryTail::of(history)) HistoryTail{stale_ratio, depth};
  return words;
}

HistoryContents unpack_history(std::span<int32_t> words) {
  auto* history = reinterpret_cast<AmaxHistory*>(words.data());
  HistoryContents contents{std::vector<int32_t>(history->length)};
  int32_t* const ring = history->ring();
  std::rotate_copy(ring, ring + history->oldest, ring + history->length, contents.amaxes.begin());
  if (history->current != AmaxHistory::kNothing) contents.current = history->current;
  return contents;
}

AmaxHistory* history_of(OpContext& ctx, Handle state, int length, int steps_ago) {
  char* const start = ctx.address_of(state);
  if (steps_ago == 0) return reinterpret_cast<AmaxHistory*>(start);
  return reinterpret_cast<AmaxHistory*>(start + bytes_before_earlier_steps(length)) + (steps_ago - 1);
}

}  // namespace mixprec::ops
