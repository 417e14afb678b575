// The extra state of delayed scaling that a linear layer needs: staleness, and the amaxes of earlier steps.
#pragma once

#include "numerics/scaling.hpp"

namespace mixprec {

// In memory a HistoryTail follows the ring of every AmaxHistory. After it come `depth` earlier histories, newest first.
// Those have no ring, because a cast that is recomputed reads only their `largest`.
struct HistoryTail {
  static constexpr int kMaxDepth = 128;

  float stale_ratio;  // Infinite for a history that is never emptied.
  int32_t depth;

  MIXPREC_INLINE static HistoryTail* of(AmaxHistory* history) {
    return reinterpret_cast<HistoryTail*>(history->ring() + history->length);
  }

  MIXPREC_INLINE AmaxHistory* earlier() { return reinterpret_cast<AmaxHistory*>(this + 1); }

  // What earlier()[i].largest becomes when the step closes.
  MIXPREC_INLINE int32_t shifted(const AmaxHistory& history, int i) {
    return i == 0 ? history.largest : earlier()[i - 1].largest;
  }

  // Whether the history's amax is far above the current step's. kNothing reads as NaN, so a step with no cast is never
  // stale.
  MIXPREC_INLINE bool is_stale(const AmaxHistory& history) const {
    return bit_cast<float>(history.current) * stale_ratio < bit_cast<float>(history.largest);
  }
};

// Clears the amaxes at first, first + stride, and so on. The caller whose `first` is 0 also clears the current step.
MIXPREC_INLINE void empty_history(AmaxHistory* history, int first, int stride) {
  for (int i = first; i < history->length; i += stride) history->ring()[i] = 0;
  if (first == 0) history->largest = 0, history->current = AmaxHistory::kNothing;
}

}  // namespace mixprec
