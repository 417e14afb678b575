// From global memory to the stages by cp.async, and from the stages to mma.sync's fragments by ldmatrix.
#pragma once

#include "cuda/gemm/common.cuh"
#include "cuda/ptx/async_copy.cuh"

namespace mixprec::cuda::gemm::sm80 {

// One operand's rows of a tile. A thread copies the same 16 bytes of every kLineStep-th line of a stage.
// Rows past the edge are left as they were in shared memory: their products are never stored.
template <Kernel kKernel, int kRows, int kElementBytes, bool kTransposed>
class Loader {
 public:
  static constexpr int kLines = kTransposed ? kKernel.row_bytes / 2 : kRows;
  static constexpr int kChunksAcross = kRows * kKernel.row_bytes / kLines / 16;
  static constexpr int kLineStep = kKernel.threads() / kChunksAcross, kCopies = kLines / kLineStep;

  __device__ __forceinline__ Loader(const Matrices& values, const Tile& tile, int first_row, int rows)
      : line_stride_(kTransposed ? values.column_stride : values.row_stride),
        rows_(min(rows - first_row, kRows)),
        to_(Layout::offset(line(), byte())),
        from_(values.address(tile.place, first_row, tile.k) + line() * line_stride_ + byte()),
        copies_(kTransposed ? (byte() < 2 * rows_ ? kCopies : 0) : (rows_ - line() + kLineStep - 1) / kLineStep) {}

  // Whether a stage that lies within K is all whole chunks.
  __device__ __forceinline__ bool has_whole_chunks() const { return !kTransposed || rows_ % 8 == 0; }

  // Share `share` of kShares of such a stage.
  template <int kShares>
  __device__ __forceinline__ void copy_if(bool wanted, SmemAddress stage, int share) const {
    const int copies = wanted ? copies_ : 0;
#pragma unroll
    for (int i = share * kCopies / kShares; i < (share + 1) * kCopies / kShares; ++i)
      ptx::cp_async_16_if(i < copies, target(stage, i), source(i));
  }

  // Any stage, with zeros after `depth` elements of K.
  __device__ __forceinline__ void copy_padded(SmemAddress stage, int depth) const {
    const int bytes = (kTransposed ? rows_ : min(depth, kKernel.row_bytes)) * kElementBytes - byte();
#pragma unroll 1
    for (int i = 0; i < copies_; ++i) {
      const int size = kTransposed && line() + i * kLineStep >= depth ? 0 : min(max(bytes, 0), 16);
      ptx::cp_async_16_padded(target(stage, i), source(i), size);
    }
  }

  __device__ __forceinline__ void advance() { from_ += kTransposed ? kLines * line_stride_ : kKernel.row_bytes; }

 private:
  using Layout = StageLayout<kRows, kKernel.row_bytes, kTransposed>;
  static_assert(kLineStep % 8 == 0 && kLines % kLineStep == 0);

  __device__ __forceinline__ static int line() { return threadIdx.x / kChunksAcross; }
  __device__ __forceinline__ static int byte() { return threadIdx.x % kChunksAcross * 16; }
  __device__ __forceinline__ SmemAddress target(SmemAddress stage, int i) const {
    return stage + Layout::moved(to_, i * kLineStep, 0);
  }
  __device__ __forceinline__ const char* source(int i) const { return from_ + i * kLineStep * line_stride_; }

  const int64_t& line_stride_;
  int rows_;
  uint32_t to_;
  const char* from_;
  int copies_;
};

// Reads 16 rows by 32 bytes of K at a time, from a warp's first row: one fragment of A, or two of B.
template <Kernel kKernel, int kRows, bool kTransposed, bool kIsB>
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
  using Layout = StageLayout<kRows, kKernel.row_bytes, kTransposed>;
  uint32_t offset_;
};

// Scales that change along K: each thread copies one, of A's or then of B's, for every kScaleBlockK of K.
template <Kernel kKernel>
class ScaleLoader {
 public:
  __device__ __forceinline__ ScaleLoader(const MatmulOp& op, const Tile& tile) {
    const int index = threadIdx.x;
    const bool of_a = index < kKernel.tile_m;
    const Operand& operand = of_a ? op.a : op.b;
    from_ =
        first_scale(operand, tile, of_a ? tile.row + index : tile.column + index - kKernel.tile_m, of_a ? op.m : op.n);
    step_ = operand.scales.column_stride;
  }

  __device__ __forceinline__ void copy_next(SmemAddress slot) {
    static_assert(!kKernel.scales_along_k() || kKernel.tile_m + kKernel.tile_n <= kKernel.threads());
    if (threadIdx.x < kKernel.tile_m + kKernel.tile_n) ptx::cp_async_4(slot + 4 * threadIdx.x, from_);
    from_ += step_;
  }

 private:
  const char* from_;
  int64_t step_;
};

}  // namespace mixprec::cuda::gemm::sm80
