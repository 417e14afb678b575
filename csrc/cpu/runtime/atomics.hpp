// Atomic updates of results that tasks share. Relaxed order is enough, because the pool synchronises when a job ends.
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

template <class Word>
MIXPREC_INLINE void atomic_max(Word& largest, Word bits) {
  Word seen = __atomic_load_n(&largest, __ATOMIC_RELAXED);
  while (seen < bits && !__atomic_compare_exchange_n(&largest, &seen, bits, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

MIXPREC_INLINE void atomic_add(int64_t& total, int64_t count) { __atomic_fetch_add(&total, count, __ATOMIC_RELAXED); }

}  // namespace mixprec::cpu::MIXPREC_ISA
