// Hopper's warpgroup matrix multiply: D[64, N] (+)= A[64, 32 bytes] * B[N, 32 bytes]^T.
#pragma once

#include "cuda/ptx/shared.cuh"
#include "numerics/dtype.hpp"

namespace mixprec::ptx {

// The descriptor of an operand in swizzled boxes with rows of kWidth bytes, as TMA writes them. The first box starts on
// a multiple of 1024 bytes. kBoxBytes is the distance between boxes, and matters only if the operand is transposed.
template <int kWidth, int kBoxBytes>
__device__ __forceinline__ uint64_t matrix_descriptor(uint32_t sixteenths) {
  constexpr uint64_t kSwizzle = kWidth == 128 ? 1 : kWidth == 64 ? 2 : 3;
  return kSwizzle << 62 | uint64_t(8 * kWidth / 16) << 32 | (sixteenths + (kBoxBytes / 16 << 16));
}

// An smem address in units of 16 bytes, as a descriptor holds it.
__device__ __forceinline__ uint32_t sixteenths(SmemAddress address) { return (address.bytes & 0x3FFFF) / 16; }

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
__device__ __forceinline__ void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. Pinning accumulators before the fence and
// after the wait stops it from moving their uses in between.
template <int kCount>
__device__ __forceinline__ void pin(float (&accumulators)[kCount]) {
#pragma unroll
  for (float& value : accumulators) asm volatile("" : "+f"(value) : : "memory");
}

// The other operands are listed first, as outputs, so that each width's names extend the last one's.
#define MIXPREC_NAMES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define MIXPREC_NAMES_32 MIXPREC_NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define MIXPREC_NAMES_64 \
  MIXPREC_NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define MIXPREC_NAMES_128                                                            \
  MIXPREC_NAMES_64                                                                   \
  ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50" \
  ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define MIXPREC_NAMES_192                                                            \
  MIXPREC_NAMES_128                                                                  \
  ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82" \
  ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define MIXPREC_NAMES_256                                                                           \
  MIXPREC_NAMES_192                                                                                 \
  ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114" \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define MIXPREC_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MIXPREC_SIXTEEN(i) MIXPREC_FOUR(i), MIXPREC_FOUR(i + 4), MIXPREC_FOUR(i + 8), MIXPREC_FOUR(i + 12)
#define MIXPREC_VALUES_16 MIXPREC_FOUR(0), MIXPREC_FOUR(4)
#define MIXPREC_VALUES_32 MIXPREC_SIXTEEN(0)
#define MIXPREC_VALUES_64 MIXPREC_VALUES_32, MIXPREC_SIXTEEN(16)
#define MIXPREC_VALUES_128 MIXPREC_VALUES_64, MIXPREC_SIXTEEN(32), MIXPREC_SIXTEEN(48)
#define MIXPREC_VALUES_192 MIXPREC_VALUES_128, MIXPREC_SIXTEEN(64), MIXPREC_SIXTEEN(80)
#define MIXPREC_VALUES_256 MIXPREC_VALUES_192, MIXPREC_SIXTEEN(96), MIXPREC_SIXTEEN(112)

// clang-format off
#define MIXPREC_WGMMA(N, A, B, suffix, transposes)                                              \
  else if constexpr (kCount == N / 2 && kA == DType::A && kB == DType::B)                         \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0;\n"                                      \
                 "  wgmma.mma_async.sync.aligned.m64n" #N suffix " {" MIXPREC_NAMES_##N "}, "   \
                 "%0, %1, p, 1, 1" transposes "; }"                                             \
                 : "+l"(a), "+l"(b), "+r"(keep), MIXPREC_VALUES_##N                             \
                 : "n"(int(kTransposeA)), "n"(int(kTransposeB)));
#define MIXPREC_WGMMA_TYPES(N, transposes)                        \
  MIXPREC_WGMMA(N, kBf16, kBf16, "k16.f32.bf16.bf16", transposes) \
  MIXPREC_WGMMA(N, kFp16, kFp16, "k16.f32.f16.f16", transposes)   \
  MIXPREC_WGMMA(N, kTf32, kTf32, "k8.f32.tf32.tf32", "")          \
  MIXPREC_WGMMA(N, kE4m3, kE4m3, "k32.f32.e4m3.e4m3", "")         \
  MIXPREC_WGMMA(N, kE4m3, kE5m2, "k32.f32.e4m3.e5m2", "")         \
  MIXPREC_WGMMA(N, kE5m2, kE4m3, "k32.f32.e5m2.e4m3", "")         \
  MIXPREC_WGMMA(N, kE5m2, kE5m2, "k32.f32.e5m2.e5m2", "")
// clang-format on

// In thread t of warp w, d[i] is row 16w + t / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (t % 4) + i % 2.
template <DType kA, DType kB, bool kTransposeA, bool kTransposeB, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(is_half(kA) || !(kTransposeA || kTransposeB));
  uint32_t keep = accumulate;
  // clang-format off
  if constexpr (false) {}
  MIXPREC_WGMMA_TYPES(16, ", %11, %12")
  MIXPREC_WGMMA_TYPES(32, ", %19, %20")
  MIXPREC_WGMMA_TYPES(64, ", %35, %36")
  MIXPREC_WGMMA_TYPES(128, ", %67, %68")
  MIXPREC_WGMMA_TYPES(192, ", %99, %100")
  MIXPREC_WGMMA_TYPES(256, ", %131, %132")
  else static_assert(kCount < 0, "no wgmma of this width and these types is spelled out above");
  // clang-format on
}

}  // namespace mixprec::ptx
