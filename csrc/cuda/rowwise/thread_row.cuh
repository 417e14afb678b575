// The row of numerics/rowwise/row.hpp for cross-entropy's loss over short rows, where one thread takes a whole row.
//
// The loss reads only the logits, so a row group would spend more on shuffles, masks and the one logarithm than on the
// logits themselves. Here a warp copies 32 consecutive rows to smem, and each lane then reduces its own row. Rows lie
// an odd number of vectors apart in smem, which avoids bank conflicts.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/rowwise/row_group.cuh"
#include "cuda/rowwise/row_segment.cuh"

namespace mixprec::cuda {

template <class Program, DType kStorage>
class ThreadRow {
 public:
  __device__ __forceinline__ ThreadRow(const RowwiseOp& op, const RowPlan& plan, const RowGroup& row_group, char* smem)
      : op_(op), plan_(plan), index_(row_group.index()), mine_(smem + threadIdx.x * plan.pitch() * 16) {}

  __device__ __forceinline__ void run() {
    if (index_ - lane() >= op_.rows) return;
    fetch();
    Program::run(op_, *this);
  }

  __device__ __forceinline__ int64_t index() const { return is_leader() ? index_ : 0; }
  __device__ __forceinline__ bool is_leader() const { return index_ < op_.rows; }

  // This is the first pass. The wait for the row is here, so that the program's own earlier loads overlap the copy.
  __device__ __forceinline__ float max() {
    ptx::cp_async_wait_group<0>();
    __syncwarp();
    if (columns() % kCount) hide_neighbours();
    VecMax<kStorage> highest;
#pragma unroll 2
    for (int step = 0; step < plan_.steps; ++step) highest.add(Stored::load(slot(step), 0));
    return highest.result();
  }

  // Sums in the order of the RegisterRow that computes this row's gradient, so that both get the same bits.
  template <class F>
  __device__ __forceinline__ Terms<float, 1> sum(F f) const {
    int virtual_lane = 0;
    return {sum_in_pairs<32>(virtual_lane, [&] {
      Terms<float, 1> total{};
      int step = virtual_lane;
#pragma unroll 1
      do {
        const Stored vec = Stored::load(slot(step), 0);
        reduce_vec<Sum>(total, VecPredicate<kCount>{0, kCount, true}, [&](int i) { return f(Cell<float>{vec[i]}); });
      } while ((step += plan_.virtual_lanes) < plan_.steps);
      return total[0];
    })};
  }

 private:
  static constexpr int kCount = vec_length(kStorage), kSize = size_of(kStorage);
  using Stored = Vec<kStorage, kCount>;

  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }
  __device__ __forceinline__ int columns() const { return op_.columns; }
  __device__ __forceinline__ char* slot(int step) const { return mine_ + step * 16; }

  // Lanes copy consecutive slots. A vector that two rows share is copied for both, usually by the same instruction.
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
      for (int iter = 1; iter < plan_.pitch(); iter += 2) copy(32 * iter + lane()), copy(32 * iter + 32 + lane());
    } else {
#pragma unroll 1
      for (int slot = lane(); slot < 32 * plan_.pitch(); slot += 32)
        if (const int at = source_of(slot); at < bytes)
          ptx::cp_async_16_padded(to + slot * 16, from + at, min(bytes - at, 16));
    }
    ptx::cp_async_commit_group();
  }

  // Sets the elements of neighbouring rows in the first and last vector to -inf, which adds nothing to a sum of
  // exponentials.
  __device__ __forceinline__ void hide_neighbours() const {
    const int shift = lane() * columns() % unsigned(kCount);
#pragma unroll 1
    for (int step = 0; step < plan_.steps; step = mixprec::max(step + 1, columns() / kCount)) {
      const int at = step * kCount - shift;
      const uint32_t mask = VecPredicate<kCount>{at, mixprec::max(columns(), at), false}.mask();
      Stored vec = Stored::load(slot(step), 0);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        uint32_t& word = vec.words[i * kSize / 4];
        if (!(mask >> i & 1))
          word = __byte_perm(word, kNegInfWord<kStorage>, kSize == 4 ? 0x7654 : i % 2 ? 0x7610 : 0x3254);
      }
      vec.store(slot(step), 0);
    }
  }

  // Returns the pairwise sum of up to kVirtualLanes virtual lanes from `virtual_lane` on, and advances that index.
  template <int kVirtualLanes, class SumOfLane>
  __device__ __forceinline__ float sum_in_pairs(int& virtual_lane, SumOfLane sum_of_lane) const {
    if constexpr (kVirtualLanes == 1) {
      const float total = sum_of_lane();
      ++virtual_lane;
      return total;
    } else {
      float total = 0;
#pragma unroll 1
      do total += sum_in_pairs<kVirtualLanes / 2>(virtual_lane, sum_of_lane);
      while (virtual_lane & kVirtualLanes / 2 && virtual_lane < min(plan_.virtual_lanes, plan_.steps));
      return total;
    }
  }

  const RowwiseOp& op_;
  const RowPlan& plan_;
  const int64_t index_;
  char* const mine_;
};

}  // namespace mixprec::cuda
