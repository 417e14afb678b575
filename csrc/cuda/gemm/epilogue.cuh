// From a consumer's totals to the output, through a ring of swizzled boxes of 64 rows by 128 bytes.
//
// A box leaves by TMA, which drains while the next tile is multiplied. An output that TMA cannot
// describe, or would overrun, leaves the same boxes by masked stores.
#pragma once

#include "cuda/gemm/pipeline.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/convert.cuh"

namespace mixprec::cuda::gemm {

// TMA clips stores only to 16 bytes, so each row must end on such a boundary as well as start on one.
inline bool can_store_by_tma(const MatmulOp& op) {
  const int64_t row_bytes = op.n * size_of(op.out_type), stride = op.m > 1 ? op.out_row_stride_bytes : row_bytes;
  return op.out_column_stride_bytes == size_of(op.out_type) && stride > 0 &&
         (reinterpret_cast<uintptr_t>(op.out) | row_bytes | stride) % 16 == 0;
}

template <Kernel kKernel>
class Epilogue {
 public:
  // `map` is null for masked stores.
  __device__ __forceinline__ Epilogue(const MatmulOp& op, const CUtensorMap* map, SharedAddress buffers, int consumer)
      : op_(op), map_(map), buffers_(buffers), barrier_(1 + consumer) {}

  // Writes 64 rows from (row, column). `value(i)` is the result for wgmma's accumulator i.
  template <class Value>
  __device__ __forceinline__ void store_slab(Value value, int row, int column) {
    constexpr int kCount = kKernel.tile_n / 2;
    if (row >= op_.m) return;
    const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 % 4 * 16;
    if (op_.out_type == Type::kFp32) {
#pragma unroll
      for (int first = 0; first < kCount; first += 16) {
#pragma unroll
        for (int i = 0; i < 16; i += 2)
          ptx::st_shared_v2(address(warp_row + lane / 4 + (i & 2) * 4, i / 4 * 32 + lane % 4 * 8), value(first + i),
                            value(first + i + 1));
        send<4>(row, column + 2 * first);
      }
    } else {
#pragma unroll
      for (int first = 0; first < kCount; first += 32) {
        if (op_.out_type == Type::kBf16)
          stage_halves<Type::kBf16>(value, first, warp_row + lane % 16, lane / 16 * 16);
        else
          stage_halves<Type::kFp16>(value, first, warp_row + lane % 16, lane / 16 * 16);
        send<2>(row, column + 2 * first);
      }
    }
  }

  // The block's memory must outlive its stores.
  __device__ __forceinline__ void drain() const {
    if (threadIdx.x % 128 == 0) ptx::bulk_wait_all();
  }

 private:
  static constexpr int kBuffers = kKernel.store_buffers;
  static_assert(kBuffers >= 2);

  __device__ __forceinline__ SharedAddress box() const { return buffers_ + buffer_ * kBoxBytes; }
  __device__ __forceinline__ SharedAddress address(int row, int byte) const {
    return box() + (row * 128 + (byte ^ row % 8 * 16));
  }

  template <Type kOut, class Value>
  __device__ __forceinline__ void stage_halves(Value value, int first, int row, int byte) const {
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      uint32_t packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        packed[i] = ptx::cvt_rn_x2<kOut>(value(first + 8 * piece + 2 * i), value(first + 8 * piece + 2 * i + 1));
      ptx::stmatrix_x4(address(row, byte + 32 * piece), packed);
    }
  }

  // One barrier says both that this box is written and that the next buffer is free again.
  template <int kBytes>
  __device__ __forceinline__ void send(int row, int column) {
    const bool issues = threadIdx.x % 128 == 0;
    ptx::fence_proxy_async();
    if (issues) ptx::bulk_wait_group_read<kBuffers - 2>();
    ptx::bar_sync(barrier_, 128);
    if (!map_) {
      store_masked<kBytes>(row, column);
    } else if (issues) {
      ptx::tma_store(*map_, column, row, box());
      ptx::bulk_commit_group();
    }
    buffer_ = (buffer_ + 1) % kBuffers;
  }

  template <int kBytes>
  __device__ __forceinline__ void store_masked(int row, int column) const {
    constexpr int kColumns = 128 / kBytes, kRowStep = 128 / kColumns;
    const int x = threadIdx.x % kColumns, first = threadIdx.x % 128 / kColumns;
    const int rows = column + x < op_.n ? lesser<int64_t>(op_.m - row, kSlabRows) : 0;
    char* to = op_.out + (row + first) * op_.out_row_stride_bytes + (column + x) * op_.out_column_stride_bytes;
#pragma unroll 2
    for (int y = first; y < rows; y += kRowStep, to += kRowStep * op_.out_row_stride_bytes) {
      if constexpr (kBytes == 4)
        *reinterpret_cast<float*>(to) = ptx::ld_shared_f32(address(y, 4 * x));
      else
        *reinterpret_cast<uint16_t*>(to) = ptx::ld_shared_u16(address(y, 2 * x));
    }
    __syncwarp();
  }

  const MatmulOp& op_;
  const CUtensorMap* map_;
  SharedAddress buffers_;
  uint32_t barrier_, buffer_ = 0;
};

}  // namespace mixprec::cuda::gemm
