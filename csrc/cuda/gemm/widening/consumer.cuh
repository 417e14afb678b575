// The warps that widen and multiply. Each has 16 rows of weights, which are the MMA's A operand, and all the tile's
// rows of activations, which are its B operand. Its accumulators therefore hold the output transposed.
#pragma once

#include "cuda/gemm/direct_epilogue.cuh"
#include "cuda/gemm/widening/producer.cuh"
#include "cuda/gemm/widening/widen.cuh"
#include "cuda/ptx/mma.cuh"

namespace mixprec::cuda::gemm::widening {

// The first of the two values of a step that a lane holds in each half of a fragment.
__device__ __forceinline__ int k_in_step(int lane, int half) {
  return kSumsWholeSteps ? lane % 4 * 4 + 2 * half : lane % 4 * 2 + 8 * half;
}

// Fills the table that gives the mainloop's form of each byte scale. All the consumer warps call it.
template <Tile kTile, DType kType>
__device__ __forceinline__ void fill_scale_table(const Arguments& arguments, SmemAddress table) {
  const float tensor_scale = arguments.weights.tensor_scale ? *arguments.weights.tensor_scale : 1;
#pragma unroll
  for (int i = 0; i < 256; i += 32 * kTile.teams * kConsumerWarps) {
    const int byte = i + threadIdx.x;
    float entry = byte_scale_value(arguments.scale_type, byte);
    if constexpr (kTile.code == CodeType::kE2m1) entry = __uint_as_float(e2m1_factors<kType>(entry, tensor_scale));
    ptx::st_shared(table + 4 * byte, entry);
  }
  // A warp that only arrived might exit before the others come, and then be counted twice.
  ptx::bar_sync(kScaleTableBarrier, kTile.threads());
}

// Sums one fragment of 16 rows of weights by 8 of activations, straight from global memory and by dequantize's rule.
template <CodeType kCode, DType kType>
__device__ __forceinline__ void sum_exactly(float (&acc)[4], const Arguments& arguments, const WorkTile& tile,
                                            int first_column, int first_row) {
  constexpr int kBits = bits_of(kCode);
  const MatmulOp& op = arguments.op;
  const int lane = threadIdx.x % 32, k_end = tile.range.first + tile.range.size;
  const char* const activations = op.a.values.address(tile.batch_coord, min(first_row + lane / 4, tile.row_end - 1), 0);
  const char *codes[2], *scales[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = min<int>(first_column + lane / 4 + 8 * i, op.n - 1);
    codes[i] = op.b.values.address(tile.batch_coord, row, 0), scales[i] = row_scales(op, tile, row);
  }
  const bool has_tensor_scale = arguments.weights.tensor_scale;
  const float tensor_scale = has_tensor_scale ? *arguments.weights.tensor_scale : 1;
  acc[0] = acc[1] = acc[2] = acc[3] = 0;
#pragma unroll 1
  for (int step_k = tile.range.first; step_k < k_end; step_k += kStepK) {
    int k[2], count[2];
    uint32_t a[4], b[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      k[half] = step_k + k_in_step(lane, half), count[half] = min(max(k_end - k[half], 0), 2);
      b[half] = Vec<kType, 2>::load_partial(activations, k[half], count[half]).words[0];
    }
    const int64_t offset = scale_offset(arguments, step_k);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto two_codes = [&](int half) {
        return Vec<DType::kE4m3, 2>::load_partial(codes[i], k[half] / (8 / kBits), (count[half] * kBits + 7) / 8)
            .words[0];
      };
      const uint32_t word = two_codes(0) | two_codes(1) << 2 * kBits;
      const float scale = arguments.scale_type == ScaleType::kFp32
                              ? *reinterpret_cast<const float*>(scales[i] + offset)
                              : byte_scale_value(arguments.scale_type, uint8_t(scales[i][offset]));
      const uint64_t halves = exact_values<kCode, kType>(word, scale, tensor_scale, has_tensor_scale);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        a[i + 2 * half] = halves >> 32 * half & ((uint64_t(1) << 16 * count[half]) - 1);
    }
    __syncwarp();
    ptx::mma<kType, kType>(acc, a, b);
  }
}

template <Tile kTile, DType kType>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Arguments& arguments, const WorkTile& tile, SmemAddress smem, int warp)
      : arguments_(arguments), tile_(tile), smem_(smem), warp_(warp), lane_(threadIdx.x % 32) {}

  // One warp has a scheduler almost to itself, so nothing else hides its latencies. It reads smem one pair of steps
  // ahead of the MMAs, across stages too, and tests the next stage's barrier before it needs the answer. The first pair
  // that it multiplies is all zeros.
  __device__ __forceinline__ void sum() {
    Pair pair{};
    bool is_full = false;
    int index = 0, parity = 0;
#pragma unroll 1
    for (int left = tile_.range.size; left > 0; left -= kTile.stage_k()) {
      const SmemAddress stage = smem_ + kFirstStage + index * kTile.stage_bytes();
      const SmemAddress empty = smem_ + kEmptyBarriers + 8 * index;
      ptx::mbarrier_poll_unless(is_full, smem_ + kFullBarriers + 8 * index, parity);
      if (++index == arguments_.stages) index = 0, parity ^= 1;
#pragma unroll
      for (int i = 0; i < kTile.pairs(); ++i) {
        const Pair next = read(stage, i);
        if (i == kTile.pairs() - 1) is_full = ptx::mbarrier_test_wait(smem_ + kFullBarriers + 8 * index, parity);
        __syncwarp();
        multiply(widen(pair));
        pair = next;
      }
      __syncwarp();
      ptx::mbarrier_arrive_if(lane_ == 0, empty);
    }
    multiply(widen(pair));
  }

  // Alone, a warp is too slow for 4-bit codes: a third of its clocks are stalls. In a relay, the two warps with the
  // same rows take the stages in turn. One widens a whole stage while the other multiplies, and then is handed the
  // accumulators, so K is still summed in order. Returns whether this warp holds the finished sums.
  //
  // A stage is widened at the end of one iteration and multiplied in the next, so each warp first multiplies zeros.
  // Within one iteration, ptxas would move the widening down among the MMAs, while the other warp waits.
  __device__ __forceinline__ bool sum_in_relay(int team) {
    const int turns = (unsigned(tile_.range.size) + kTile.stage_k() - 1) / kTile.stage_k();
    const SmemAddress handed = buffer() + 16 * lane_;
    const int own_barrier = kRelayBarriers + 2 * warp_ + team;
    Widened pairs[kTile.pairs()] = {};
#pragma unroll 1
    for (int turn = team - 2, index = team, parity = 0;;) {
      if (turn > 0) {
        ptx::bar_sync(own_barrier, 64);
#pragma unroll
        for (int i = 0; i < kFragments; ++i) {
          const float4 four = ptx::ld_shared<float4>(handed + 512 * i);
          memcpy(acc_[i], &four, sizeof four);
        }
      }
#pragma unroll
      for (const Widened& pair : pairs) multiply(pair);
      if (turn >= 0 && turn + 1 < turns) {
#pragma unroll
        for (int i = 0; i < kFragments; ++i)
          ptx::st_shared(handed + 512 * i, bit_cast<int4>(make_float4(acc_[i][0], acc_[i][1], acc_[i][2], acc_[i][3])));
        ptx::bar_arrive(own_barrier ^ 1, 64);
      }
      if ((turn += 2) >= turns) break;

      const SmemAddress stage = smem_ + kFirstStage + index * kTile.stage_bytes();
      ptx::mbarrier_poll_unless(false, smem_ + kFullBarriers + 8 * index, parity);
#pragma unroll
      for (int i = 0; i < kTile.pairs(); ++i) pairs[i] = widen(read(stage, i));
      __syncwarp();
      ptx::mbarrier_arrive_if(lane_ == 0, smem_ + kEmptyBarriers + 8 * index);
      if ((index += 2) >= arguments_.stages) index -= arguments_.stages, parity ^= 1;
    }
    __syncwarp();
    return team == max(turns - 1, 0) % 2;
  }

  // Each fragment passes through smem, which transposes it and gives a thread four neighbouring outputs.
  __device__ __forceinline__ void store() const {
    const int first_column = tile_.column + 16 * warp_;
    if (first_column >= arguments_.op.n) return;
    // Four even or odd rows are written together and two neighbours are read together, each in different banks.
    const auto row_at = [&](int row) { return buffer() + 4 * (row / 2 * 24 + row % 2 * 112); };
    const DirectEpilogue epilogue(arguments_.op, tile_, first_column + lane_ % 4 * 4);
#pragma unroll 1
    for (int fragment = 0, row = tile_.row; fragment < kFragments && row < tile_.row_end; ++fragment, row += 8) {
      float acc[4];
#pragma unroll
      for (int i = 0; i < 4 * kFragments; ++i)
        if (i < 4 || i / 4 == fragment) acc[i % 4] = acc_[i / 4][i % 4];

      bool is_suspect = missed_nans_ & 0x8080'8080;
#pragma unroll
      for (int i = 0; i < 4; ++i) is_suspect |= row + lane_ % 4 * 2 + i % 2 < tile_.row_end && !isfinite(acc[i]);
      if (__any_sync(ptx::kAllLanes, is_suspect)) {
        mark_unusual();
        sum_exactly<kTile.code, kType>(acc, arguments_, tile_, first_column, row);
      }

#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::st_shared(row_at(lane_ % 4 * 2 + i % 2) + 4 * (lane_ / 4 + i / 2 * 8), acc[i]);
      __syncwarp();
      const float4 four = ptx::ld_shared<float4>(row_at(lane_ / 4) + lane_ % 4 * 16);
      float values[1][4] = {{four.x, four.y, four.z, four.w}};
      epilogue.run(values, row + lane_ / 4, 0);
      __syncwarp();
    }
  }

 private:
  static constexpr int kFragments = kTile.m / 8, kStepBytes = kStepK * bits_of(kTile.code) / 8;

  // Two steps of both operands. Codes and scales are indexed by 2 * step + the half of the warp's rows.
  struct Pair {
    uint32_t codes[4], scales[4];
    uint2 activations[2][kFragments];
  };

  struct Widened {
    uint32_t weights[2][4];
    uint2 activations[2][kFragments];
  };

  __device__ __forceinline__ SmemAddress buffer() const { return smem_ + kBuffers + warp_ * kBufferBytes; }

  __device__ __forceinline__ Pair read(SmemAddress stage, int index) const {
    Pair pair;
    if constexpr (!kSumsWholeSteps) {
      const uint32_t first = CodesLayout::offset(16 * warp_ + lane_ / 4, kStepBytes == 16 ? k_in_step(lane_, 0) : 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const SmemAddress step = stage + CodesLayout::moved(first, i % 2 * 8, kStepBytes * (2 * index + i / 2));
        if constexpr (kStepBytes == 16) {
          pair.codes[i] = ptx::ld_shared<uint16_t>(step) + ptx::ld_shared<uint16_t>(step + 8) * 0x1'0000u;
        } else {
          const uint2 words = ptx::ld_shared<uint2>(step);
          pair.codes[i] = __byte_perm(words.x, words.y, 0x40 + lane_ % 4 * 0x11) & 0xFFFF;
        }
      }
    } else if constexpr (kStepBytes == 16) {
      const uint32_t first = CodesLayout::offset(16 * warp_ + lane_ % 16, lane_ / 16 * 16);
      ptx::ldmatrix_x4(pair.codes, stage + CodesLayout::moved(first, 0, 32 * index));
    } else {
      const uint32_t first = CodesLayout::offset(16 * warp_ + lane_ / 4, lane_ % 4 * 2);
      const SmemAddress unit = stage + CodesLayout::moved(first, 0, 16 * index);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pair.codes[i] = ptx::ld_shared<uint16_t>(unit + i % 2 * 8 * kStageRowBytes + i / 2 * 8);
    }

    const SmemAddress entry = stage + kTile.scales_offset() + (8 * warp_ + lane_ / 4) * kTile.entry_bytes();
    if constexpr (kTile.code == CodeType::kE2m1) {
      const uint4 four = ptx::ld_shared<uint4>(entry + index * kTile.slot_bytes());
      memcpy(pair.scales, &four, sizeof four);
    } else {
      const uint2 two = ptx::ld_shared<uint2>(entry + (index >> arguments_.slot_shift) * kTile.slot_bytes());
      pair.scales[0] = pair.scales[2] = two.x, pair.scales[1] = pair.scales[3] = two.y;
    }

    if constexpr (!kSumsWholeSteps) {
      const SmemAddress rows =
          stage + kTile.activations_offset() + lane_ % 8 * kTile.activations_pitch() + lane_ / 8 * 16;
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        uint32_t four[4];
        ptx::ldmatrix_x4(four, rows + 8 * fragment * kTile.activations_pitch() + 2 * kPairK * index);
        pair.activations[0][fragment] = {four[0], four[1]}, pair.activations[1][fragment] = {four[2], four[3]};
      }
      return pair;
    }
    const SmemAddress first =
        stage + kTile.activations_offset() + lane_ / 4 * kTile.activations_pitch() + lane_ % 4 * 8;
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int step = i / kFragments, fragment = i % kFragments;
      pair.activations[step][fragment] =
          ptx::ld_shared<uint2>(first + 8 * fragment * kTile.activations_pitch() + 2 * kStepK * (2 * index + step));
    }
    return pair;
  }

  __device__ __forceinline__ Widened widen(const Pair& pair) {
    Widened wide;
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) wide.activations[i % 2][i / 2] = pair.activations[i % 2][i / 2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      missed_nans_ |= missed_nans<kTile.code>(pair.codes[i]);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        wide.weights[i / 2][i % 2 + 2 * half] = widen_pair<kTile.code, kType>(pair.codes[i], half, pair.scales[i]);
    }
    return wide;
  }

  __device__ __forceinline__ void multiply(const Widened& pair) {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const uint2 both = pair.activations[i / kFragments][i % kFragments];
      const uint32_t b[2] = {both.x, both.y};
      ptx::mma<kType, kType>(acc_[i % kFragments], pair.weights[i / kFragments], b);
    }
  }

  const Arguments& arguments_;
  const WorkTile& tile_;
  SmemAddress smem_;
  int warp_, lane_;
  float acc_[kFragments][4] = {};
  uint32_t missed_nans_ = 0;
};

}  // namespace mixprec::cuda::gemm::widening
