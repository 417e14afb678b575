// The warps that fill the stages. They take turns, and one warp fills a whole stage.
#pragma once

#include <utility>

#include "cuda/gemm/common.cuh"
#include "cuda/gemm/sm90/cta.cuh"
#include "cuda/gemm/widening/layout.hpp"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/cache_hints.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/mbarrier_poll.cuh"

namespace mixprec::cuda::gemm::widening {

using CodesLayout = Swizzled<kTileN, kStageRowBytes>;

// A stage is full once each lane's cp.async copies have landed, and one lane has arrived for the rest.
constexpr int kFullArrivals = 32 + 1;

// The scale of the first block of a row of weights. A row past the edge uses the last row's.
__device__ __forceinline__ const char* row_scales(const MatmulOp& op, const WorkTile& tile, int row) {
  if (!op.b.scales.data) return reinterpret_cast<const char*>(&kUnitScale);
  return op.b.scale_address(tile.batch_coord, unsigned(min<int>(row, op.n - 1)), 0);
}

// The distance in bytes from a row's first scale to the scale of column k. A column past the edge uses the last one's.
__device__ __forceinline__ int64_t scale_offset(const Arguments& arguments, unsigned k) {
  const unsigned block_k = arguments.weights.block_k;
  return block_k ? min<unsigned>(k, arguments.op.k - 1) / block_k * arguments.op.b.scales.column_stride : 0;
}

template <Tile kTile>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Arguments& arguments, const WorkTile& tile, SmemAddress smem)
      : arguments_(arguments),
        op_(arguments.op),
        tile_(tile),
        smem_(smem),
        lane_(threadIdx.x % 32),
        k_end_(tile.range.first + tile.range.size),
        activations_(op_.a.values.address(tile.batch_coord, tile.row, 0)) {
#pragma unroll
    for (int i = 0; i < 2; ++i) scales_[i] = row_scales(op_, tile, tile.column + lane_ / 8 * 16 + lane_ % 8 + 8 * i);
  }

  // A barrier's parity tells only two phases apart, so no more warps work than there are stages.
  __device__ __forceinline__ void run(int warp) {
    const int stages = arguments_.stages, warps = min(kProducerWarps, stages);
    const unsigned stride = warps * kTile.stage_k();
    unsigned k = warp < warps ? tile_.range.first + warp * kTile.stage_k() : k_end_;
    bool awaits_table = has_byte_scales();
    if (has_byte_scales() && k < k_end_) load_byte_scales(k);
#pragma unroll 1
    for (int index = warp, parity = 1; k < k_end_; k += stride) {
      const SmemAddress stage = smem_ + kFirstStage + index * kTile.stage_bytes();
      const SmemAddress full = smem_ + kFullBarriers + 8 * index;
      ptx::mbarrier_poll_idly(smem_ + kEmptyBarriers + 8 * index, parity);
      copy_codes(stage, full, k);
      copy_activations(stage + kTile.activations_offset(), k);
      const SmemAddress entry = stage + kTile.scales_offset() + lane_ * kTile.entry_bytes();
      if (has_byte_scales()) {
        if (std::exchange(awaits_table, false)) await_table();
        store_byte_scales(entry);
      } else {
        copy_float_scales(entry, k);
      }
      ptx::cp_async_mbarrier_arrive_noinc(full);
      __syncwarp();
      ptx::mbarrier_arrive_if(lane_ == 0, full);
      if (has_byte_scales() && k + stride < k_end_) load_byte_scales(k + stride);
      if ((index += warps) >= stages) index -= stages, parity ^= 1;
    }
    if (awaits_table) await_table();
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
  }

 private:
  static constexpr bool kIsE2m1 = kTile.code == CodeType::kE2m1;
  static constexpr int kPairs = kTile.pairs(), kCodesPerByte = 8 / bits_of(kTile.code);

  __device__ __forceinline__ bool has_byte_scales() const {
    return kIsE2m1 || (kTile.code == CodeType::kE4m3 && arguments_.scale_type != ScaleType::kFp32);
  }
  __device__ __forceinline__ bool has_scale_per_step() const {
    return kIsE2m1 && arguments_.scale_type == ScaleType::kE4m3;
  }
  __device__ __forceinline__ static void await_table() { ptx::bar_sync(kScaleTableBarrier, kTile.threads()); }

  // Whatever lies outside the weights arrives as zeros.
  __device__ __forceinline__ void copy_codes(SmemAddress to, SmemAddress full, unsigned k) const {
    const int first_byte = k / kCodesPerByte;
#if __CUDA_ARCH__ == 900
    if (arguments_.uses_tma) {
      if (ptx::elect_sync()) {
        ptx::mbarrier_expect_tx(full, kTileN * kStageRowBytes);
        const ptx::TmaCoord matrix = sm90::tma_coord_of(op_.b.values, tile_.batch_coord);
        ptx::tma_load(to, arguments_.codes, sm90::at(matrix, first_byte, tile_.column), full);
      }
      return;
    }
#endif
    const int byte = lane_ % 8 * 16, first_row = lane_ / 8, rows = op_.n - tile_.column - first_row;
    const int bytes = min(max((int(op_.k) + kCodesPerByte - 1) / kCodesPerByte - first_byte - byte, 0), 16);
    const char* const corner = op_.b.values.address(tile_.batch_coord, tile_.column, 0);
    const char* from = corner + first_row * op_.b.values.row_stride + first_byte + byte;
#pragma unroll 4
    for (int row = 0; row < kTileN; row += 4, from += 4 * op_.b.values.row_stride) {
      const int wanted = row < rows ? bytes : 0;
      ptx::cp_async_16_padded(to + CodesLayout::offset(first_row + row, byte), wanted ? from : corner, wanted);
    }
  }

  // Columns past the tile's range of K are zeros. Rows past its end are left as they are, and give outputs that nobody
  // reads.
  __device__ __forceinline__ void copy_activations(SmemAddress to, unsigned k) const {
    constexpr int kLanesAcross = kTile.stage_k() / 8, kRowStep = 32 / kLanesAcross;
    const int column = lane_ % kLanesAcross * 8, first_row = lane_ / kLanesAcross;
    const int bytes = 2 * min(max(int(k_end_ - k) - column, 0), 8), rows = min(tile_.row_end - tile_.row, kTile.m);
    const char* from = activations_ + first_row * op_.a.values.row_stride + (bytes ? 2 * int64_t(k + column) : 0);
    to = to + first_row * kTile.activations_pitch() + 2 * column;
#pragma unroll 2
    for (int row = first_row; row < rows; row += kRowStep) {
      ptx::cp_async_16_padded(to, from, bytes);
      to = to + kRowStep * kTile.activations_pitch(), from += kRowStep * op_.a.values.row_stride;
    }
  }

  __device__ __forceinline__ void copy_float_scales(SmemAddress entry, unsigned k) const {
#pragma unroll 1
    for (int slot = 0; slot < kPairs >> arguments_.slot_shift; ++slot) {
      const int64_t offset = scale_offset(arguments_, k + (slot * kPairK << arguments_.slot_shift));
#pragma unroll
      for (int i = 0; i < 2; ++i) ptx::cp_async_4(entry + slot * kTile.slot_bytes() + 4 * i, scales_[i] + offset);
    }
  }

  // Rows of byte scales are too loosely aligned for cp.async. They wait in registers for this warp's next turn.
  __device__ __forceinline__ void load_byte_scales(unsigned k) {
    if (has_scale_per_step())
      load_byte_scales<kIsE2m1 ? kStepK : kPairK>(k);
    else
      load_byte_scales<kPairK>(k);
  }

  template <int kBlockK>
  __device__ __forceinline__ void load_byte_scales(unsigned k) {
    constexpr int kCount = kTile.stage_k() / kBlockK;
    const int first = k / kBlockK, left = (unsigned(op_.k) - 1) / kBlockK + 1 - first;
    const int64_t stride = op_.b.scales.column_stride;
    const char* const from[2] = {scales_[0] + first * stride, scales_[1] + first * stride};
    const bool is_whole = stride == 1 && left >= kCount;
    const unsigned address_bits = uintptr_t(from[0]) | uintptr_t(from[1]);
    if (__all_sync(ptx::kAllLanes, is_whole && address_bits % kCount == 0)) {
#pragma unroll
      for (int i = 0; i < 2; ++i) ptx::ld_global_l2_256<kCount / 4>(bytes_[i], from[i]);
    } else if (__all_sync(ptx::kAllLanes, is_whole && address_bits % 2 == 0)) {
#pragma unroll
      for (int j = 0; j < kCount / 2; ++j) {
        const uint16_t* const halves = reinterpret_cast<const uint16_t*>(from[j % 2]) + j / 2 * 2;
        bytes_[j % 2][j / 2] = halves[0] | halves[1] << 16;
      }
    } else {
#pragma unroll
      for (int j = 0; j < kCount / 2; ++j) {
        uint32_t word = 0;
#pragma unroll
        for (int byte = 0; byte < 4; ++byte)
          word |= uint32_t(uint8_t(from[j % 2][min(j / 2 * 4 + byte, left - 1) * stride])) << 8 * byte;
        bytes_[j % 2][j / 2] = word;
      }
    }
  }

  __device__ __forceinline__ int look_up(int row, int index) const {
    return ptx::ld_shared<int>(smem_ + kScaleTable + 4 * __byte_perm(bytes_[row][index / 4], 0, 0x4440 + index % 4));
  }

  // All the look-ups come before the first store, so that their latencies overlap.
  __device__ __forceinline__ void store_byte_scales(SmemAddress entry) const {
    int4 words[kPairs];
    if (has_scale_per_step()) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        words[i] = {look_up(0, 2 * i), look_up(1, 2 * i), look_up(0, 2 * i + 1), look_up(1, 2 * i + 1)};
    } else {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) words[i].z = words[i].x = look_up(0, i), words[i].w = words[i].y = look_up(1, i);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if constexpr (kIsE2m1)
        ptx::st_shared(entry + i * kTile.slot_bytes(), words[i]);
      else
        ptx::st_shared(entry + i * kTile.slot_bytes(), __int_as_float(words[i].x), __int_as_float(words[i].y));
    }
  }

  const Arguments& arguments_;
  const MatmulOp& op_;
  const WorkTile& tile_;
  SmemAddress smem_;
  int lane_;
  unsigned k_end_;
  const char* activations_;
  const char* scales_[2];  // Of the two rows whose entry this lane fills.
  uint32_t bytes_[2][4] = {};
};

}  // namespace mixprec::cuda::gemm::widening
