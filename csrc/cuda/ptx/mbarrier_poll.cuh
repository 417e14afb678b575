// Waits on an mbarrier for kernels that also run before Hopper. Those GPUs have no try_wait, and can only poll.
#pragma once

#include "cuda/ptx/mbarrier.cuh"

namespace mixprec::ptx {

// Returns once the phase of this parity has ended, and at once if a test has `seen` that already.
__device__ __forceinline__ void mbarrier_poll_unless(bool seen, SmemAddress barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  mbarrier_wait_unless(seen, barrier, parity);
#else
  while (!seen) seen = mbarrier_test_wait(barrier, parity);
#endif
}

// The wait of a warp that is far ahead, and whose polling must not take other warps' issue slots.
__device__ __forceinline__ void mbarrier_poll_idly(SmemAddress barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  mbarrier_wait(barrier, parity);
#else
  while (!mbarrier_test_wait(barrier, parity)) __nanosleep(100);
#endif
}

}  // namespace mixprec::ptx
