// Copies operands from global memory to smem stages by cp.async, and from the stages to mma.sync fragments by ldmatrix.
#pragma once

#include "cuda/gemm/common.cuh"
#include "cuda/gemm/sm80/configs.hpp"
#include "cuda/ptx/async_copy.cuh"

namespace mixprec::cuda::gemm::sm80 {

// Copies one operand's tile, a stage at a time. Each thread copies the same 16 bytes of every kSmemRowStep-th smem row.
// Rows past the matrix's edge keep whatever smem held, which is harmless because their outputs are never stored.
template <Config kConfig, int kRows, int kElementBytes, bool kTransposed>
class Loader {
 public:
  static constexpr int kSmemRows = kTransposed ? kConfig.tile_k_bytes / 2 : kRows;
  static constexpr int kVecsPerSmemRow = kRows * kConfig.tile_k_bytes / kSmemRows / 16;
  static constexpr int kSmemRowStep = kConfig.threads() / kVecsPerSmemRow, kCopies = kSmemRows / kSmemRowStep;
  using Layout = StageLayout<kRows, kConfig.tile_k_bytes, kTransposed>;
  static_assert(kSmemRowStep % 8 == 0 && kSmemRows % kSmemRowStep == 0);

  __device__ __forceinline__ static int smem_row() { return threadIdx.x / kVecsPerSmemRow; }
  __device__ __forceinline__ static int byte() { return threadIdx.x % kVecsPerSmemRow * 16; }

  __device__ __forceinline__ Loader(const Matrices& values, const WorkTile& tile, int first_row, int rows)
      : leading_stride_(kTransposed ? values.column_stride : values.row_stride),
        rows_(min(rows - first_row, kRows)),
        to_(Layout::offset(smem_row(), byte())),
        from_(values.address(tile.batch_coord, first_row, tile.range.first) + smem_row() * leading_stride_ + byte()),
        copies_(kTransposed ? (byte() < 2 * rows_ ? kCopies : 0)
                            : (rows_ - smem_row() + kSmemRowStep - 1) / kSmemRowStep) {}

  // Whether every copy is a full 16 bytes, in a stage that does not cross the end of K.
  __device__ __forceinline__ bool has_whole_vecs() const { return !kTransposed || rows_ % 8 == 0; }

  // Issues one of kSlices slices of this thread's copies for a stage, so that the mainloop can spread the copies among
  // its MMAs. Every copy must be a full 16 bytes.
  template <int kSlices>
  __device__ __forceinline__ void copy_if(bool wanted, SmemAddress stage, int slice) const {
    const int copies = wanted ? copies_ : 0;
#pragma unroll
    for (int i = slice * kCopies / kSlices; i < (slice + 1) * kCopies / kSlices; ++i)
      ptx::cp_async_16_if(i < copies, target(stage, i), source(i));
  }

  // The slow path, which can copy any stage. It writes zeros after `k_size` elements of K.
  __device__ __forceinline__ void copy_padded(SmemAddress stage, int k_size) const {
    const int bytes = (kTransposed ? rows_ : min(k_size, kConfig.tile_k_bytes)) * kElementBytes - byte();
#pragma unroll 1
    for (int i = 0; i < copies_; ++i) {
      const int size = kTransposed && smem_row() + i * kSmemRowStep >= k_size ? 0 : min(max(bytes, 0), 16);
      ptx::cp_async_16_padded(target(stage, i), source(i), size);
    }
  }

  __device__ __forceinline__ void advance() {
    from_ += kTransposed ? kSmemRows * leading_stride_ : kConfig.tile_k_bytes;
  }

 private:
  __device__ __forceinline__ SmemAddress target(SmemAddress stage, int i) const {
    return stage + Layout::moved(to_, i * kSmemRowStep, 0);
  }
  __device__ __forceinline__ const char* source(int i) const { return from_ + i * kSmemRowStep * leading_stride_; }

  const int64_t& leading_stride_;
  int rows_;
  uint32_t to_;
  const char* from_;
  int copies_;
};

// Reads a warp's fragments from a stage. Each ldmatrix reads 16 rows by 32 bytes of K: one fragment of A, or two of B.
template <Config kConfig, int kRows, bool kTransposed, bool kIsB>
class FragmentReader {
 public:
  __device__ __forceinline__ explicit FragmentReader(int first_row) {
    const int lane = threadIdx.x % 32, low = lane / 8 % 2, high = lane / 16;
    const int row = first_row + 8 * (kIsB ? high : low), k_half = kIsB ? low : high;
    offset_ =
        kTransposed ? Layout::offset(8 * k_half + lane % 8, 2 * row) : Layout::offset(row + lane % 8, 16 * k_half);
  }

  template <int kCount>
  __device__ __forceinline__ void read(uint32_t (&fragments)[kCount][4], SmemAddress stage, int step) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      ptx::ldmatrix_x4<kTransposed>(fragments[i], stage + (kTransposed ? Layout::moved(offset_, 16 * step, 32 * i)
                                                                       : Layout::moved(offset_, 16 * i, 32 * step)));
  }

 private:
  using Layout = StageLayout<kRows, kConfig.tile_k_bytes, kTransposed>;
  uint32_t offset_;
};

// Copies block scales to smem. For every kScaleBlockK elements of K, the first tile_m threads each copy one scale of A,
// and the next tile_n threads each copy one scale of B.
template <Config kConfig>
class ScaleLoader {
 public:
  __device__ __forceinline__ ScaleLoader(const MatmulOp& op, const WorkTile& tile) {
    const int index = threadIdx.x;
    const bool of_a = index < kConfig.tile_m;
    const Operand& operand = of_a ? op.a : op.b;
    from_ =
        first_scale(operand, tile, of_a ? tile.row + index : tile.column + index - kConfig.tile_m, of_a ? op.m : op.n);
    step_ = operand.scales.column_stride;
  }

  __device__ __forceinline__ void copy_next(SmemAddress slot) {
    static_assert(!kConfig.scales_along_k() || kConfig.tile_m + kConfig.tile_n <= kConfig.threads());
    if (threadIdx.x < kConfig.tile_m + kConfig.tile_n) ptx::cp_async_4(slot + 4 * threadIdx.x, from_);
    from_ += step_;
  }

 private:
  const char* from_;
  int64_t step_;
};

}  // namespace mixprec::cuda::gemm::sm80
