// The cp.async with which a convolution gathers its input.
#pragma once

#include "cuda/ptx/shared.cuh"

namespace mixprec::ptx {

// It writes zeros, and reads nothing, unless `is_inside`. The copy is predicated, so that it stays in one basic block
// with the MMAs around it. It goes through L1, since neighbouring taps read the same pixels.
__device__ __forceinline__ void cp_async_16_or_zeros_if(bool wanted, SmemAddress to, const void* from, bool is_inside) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 16, %3; }"
               :
               : "r"(to.bytes), "l"(from), "r"(uint32_t(wanted)), "r"(is_inside ? 16 : 0)
               : "memory");
}

}  // namespace mixprec::ptx
