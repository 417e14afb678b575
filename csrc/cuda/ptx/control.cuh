// Control of threads, registers and the order of kernels, and hints that steer ptxas.
#pragma once

#include <cstdint>

namespace mixprec::ptx {

constexpr uint32_t kAllLanes = 0xFFFF'FFFF;

// Passes a value that is the same in every lane through a shuffle. ptxas then knows that the value may live in a
// uniform register, and cannot recompute it inside a loop.
__device__ __forceinline__ uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// Reads threadIdx.x again. Values derived from it are then not hoisted out of a loop, where they would fill registers.
__device__ __forceinline__ uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Returns `value`, but stops the compiler from hoisting what is derived from it out of a rare branch.
__device__ __forceinline__ int no_hoist(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// True in one lane of a converged warp. Unlike `lane == 0`, it tells ptxas that only one thread
// goes on, which keeps TMA's operands in uniform registers.
__device__ __forceinline__ bool elect_sync() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A whole warpgroup must call these. `inc` waits until another warpgroup has released enough registers with `dec`.
template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

// A kernel launched with programmatic dependent launch (PDL) may start early, and must not touch global memory before
// this wait. Only Hopper's code is launched that way.
__device__ __forceinline__ void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// The next PDL kernel may start once a thread of each CTA has got here.
__device__ __forceinline__ void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" : : : "memory");
#endif
}

}  // namespace mixprec::ptx
