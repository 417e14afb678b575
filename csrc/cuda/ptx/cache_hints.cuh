// Loads from global memory that carry a hint for L2.
#pragma once

#include <cstdint>

namespace mixprec::ptx {

// Loads 1, 2 or 4 aligned words. A miss brings the 256 bytes around them into L2.
template <int kWords>
__device__ __forceinline__ void ld_global_l2_256(uint32_t (&to)[4], const void* from) {
  if constexpr (kWords == 1)
    asm volatile("ld.global.L2::256B.b32 %0, [%1];" : "=r"(to[0]) : "l"(from));
  else if constexpr (kWords == 2)
    asm volatile("ld.global.L2::256B.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
  else
    asm volatile("ld.global.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from));
}

}  // namespace mixprec::ptx
