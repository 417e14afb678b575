// A short row of numerics/rowwise/row.hpp that one lane has to itself, for cross-entropy's loss.
//
// Logits are all that the loss reads, so a team would spend more on its shuffles, its masks and the one logarithm than
// on them. Here a warp copies 32 consecutive rows to shared memory, and each lane then folds its own. Rows lie an odd
// number of chunks apart there, so lanes keep to different banks.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/rowwise/row_group.cuh"
#include "cuda/rowwise/row_segment.cuh"

namespace mixprec::cuda {

template <class Program, DType kStorage>
class LaneRow {
 public:
  __device__ __forceinline__ LaneRow(const RowwiseOp& op, const RowPlan& plan, const Team& team, char* memory)
      : op_(op), plan_(plan), index_(team.index()), mine_(memory + threadIdx.x * plan.pitch() * 16) {}

  __device__ __forceinline__ void run() {
    if (index_ - lane() >= op_.rows) return;
    fetch();
    Program::run(op_, *this);
  }

  __device__ __forceinline__ int64_t index() const { return leads() ? index_ : 0; }
  __device__ __forceinline__ bool leads() const { return index_ < op_.rows; }

  // This is the first pass. It waits for the row, so that the program's own loads need not.
  __device__ __forceinline__ float max() {
    ptx::cp_async_wait_group<0>();
    __syncwarp();
    if (columns() % kCount) hide_neighbours();
    ChunkMax<kStorage> most;
#pragma unroll 2
    for (int step = 0; step < plan_.steps; ++step) most.add(Stored::load(slot(step), 0));
    return most.result();
  }

  // In the order of the team that holds this row for its gradient, so both have the same sum.
  template <class F>
  __device__ __forceinline__ Terms<float, 1> sum(F f) const {
    int strand = 0;
    return {sum_in_pairs<32>(strand, [&] {
      Terms<float, 1> total{};
      int step = strand;
#pragma unroll 1
      do {
        const Stored chunk = Stored::load(slot(step), 0);
        fold_chunk<Sum>(total, Spot<kCount>{0, kCount, true}, [&](int i) { return f(Cell<float>{chunk[i]}); });
      } while ((step += plan_.strands) < plan_.steps);
      return total[0];
    })};
  }

 private:
  static constexpr int kCount = chunk_length(kStorage), kSize = size_of(kStorage);
  using Stored = Vec<kStorage, kCount>;

  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }
  __device__ __forceinline__ int columns() const { return op_.columns; }
  __device__ __forceinline__ char* slot(int step) const { return mine_ + step * 16; }

  // Lanes take consecutive slots. A chunk that two rows share is copied for both, mostly by one instruction.
  __device__ __forceinline__ void fetch() const {
    const int64_t first_row = index_ - lane();
    const int row_bytes = columns() * kSize, bytes = int(min<int64_t>(op_.rows - first_row, 32)) * row_bytes;
    const char* from = op_.x.data + first_row * row_bytes;
    const ptx::SmemAddress to = ptx::smem_address(mine_ - lane() * plan_.pitch() * 16);
    const auto source_of = [&](int slot) {
      return (slot * 16 + (slot * plan_.inverse_pitch >> 20) * (row_bytes - plan_.pitch() * 16)) & -16;
    };
    if (bytes % 16 == 0) {
      const auto copy = [&](int slot) {
        ptx::cp_async<16>(to + slot * 16, from + unsigned(min(source_of(slot), bytes - 16)));
      };
      copy(lane());
#pragma unroll 1
      for (int turn = 1; turn < plan_.pitch(); turn += 2) copy(32 * turn + lane()), copy(32 * turn + 32 + lane());
    } else {
#pragma unroll 1
      for (int slot = lane(); slot < 32 * plan_.pitch(); slot += 32)
        if (const int at = source_of(slot); at < bytes)
          ptx::cp_async_16_padded(to + slot * 16, from + at, min(bytes - at, 16));
    }
    ptx::cp_async_commit_group();
  }

  // What the first and last chunks have of other rows becomes -inf, which adds nothing to a sum of exponentials.
  __device__ __forceinline__ void hide_neighbours() const {
    const int shift = lane() * columns() % unsigned(kCount);
#pragma unroll 1
    for (int step = 0; step < plan_.steps; step = mixprec::max(step + 1, columns() / kCount)) {
      const int at = step * kCount - shift;
      const uint32_t mask = Spot<kCount>{at, mixprec::max(columns(), at), false}.mask();
      Stored chunk = Stored::load(slot(step), 0);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        uint32_t& word = chunk.words[i * kSize / 4];
        if (!(mask >> i & 1))
          word = __byte_perm(word, kLeastWord<kStorage>, kSize == 4 ? 0x7654 : i % 2 ? 0x7610 : 0x3254);
      }
      chunk.store(slot(step), 0);
    }
  }

  // Of up to kStrands strands from `strand` on, which it advances.
  template <int kStrands, class SumOfStrand>
  __device__ __forceinline__ float sum_in_pairs(int& strand, SumOfStrand sum_of_strand) const {
    if constexpr (kStrands == 1) {
      const float total = sum_of_strand();
      ++strand;
      return total;
    } else {
      float total = 0;
#pragma unroll 1
      do total += sum_in_pairs<kStrands / 2>(strand, sum_of_strand);
      while (strand & kStrands / 2 && strand < min(plan_.strands, plan_.steps));
      return total;
    }
  }

  const RowwiseOp& op_;
  const RowPlan& plan_;
  const int64_t index_;
  char* const mine_;
};

}  // namespace mixprec::cuda
