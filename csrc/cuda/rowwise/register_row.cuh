// The row of numerics/rowwise/row.hpp, kept in registers as float32.
//
// A row group is persistent, and each thread has the same columns in all of its rows. So a thread computes its
// predicates and reads its weights once, and sums the weights' gradients in registers. cp.async prefetches the next
// rows into a ring of stages in smem.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/rowwise/row_group.cuh"
#include "cuda/rowwise/weights.cuh"

namespace mixprec::cuda {

template <class Program, DType kStorage>
class RegisterRow {
 public:
  __device__ __forceinline__ RegisterRow(const RowwiseOp& op, const RowPlan& plan, RowGroup& row_group, char* smem)
      : op_(op),
        plan_(plan),
        row_group_(row_group),
        x_(smem, op.x, kStages * plan.steps),
        dy_(x_.end(), op.dy, kStages * plan.steps) {}

  __device__ __forceinline__ void run() {
    const int64_t row_group = row_group_.index(), start = row_group * op_.columns;
    const auto segment = RowSegment<kCount>::of(plan_, row_group_.warp(), start & plan_.shift_mask, row_group_.lane(),
                                                0, row_group < plan_.row_groups ? op_.columns : 0);
    at_ = segment.at, length_ = segment.length, first_ = start + segment.first + at_;
    steps_ = (length_ - at_ + stride() - 1) / kCount >> plan_.lane_bits;
    bool has_partial = false;
#pragma unroll
    for (int step = 0; step < kSteps && step < steps_; ++step) {
      const uint32_t bits = VecPredicate<kCount>{at_ + step * stride(), length_}.bits;
      masks_ |= bits << step * kCount, has_partial |= bits != kWhole;
    }
    is_ragged_ = __any_sync(kAllLanes, has_partial);
    iters_ = row_group >= plan_.row_groups
                 ? 0
                 : plan_.iters - (row_group + (plan_.iters - 1) * plan_.row_groups >= op_.rows);
#pragma unroll 1
    for (int iter = 0; iter < kStages; ++iter) fetch(iter, iter * plan_.steps, first_ + iter * plan_.iter_elements);
    if constexpr (Program::kHasWeights) {
      for_each_predicate([&](int step, VecPredicate<kCount> pred) {
        const int64_t channel = first_channel(plan_, row_group), column = segment.first + pred.at;
        load_parameters(op_, plan_, op_.norm.weight, 1, channel, column, cells_[step].weight);
        load_parameters(op_, plan_, op_.norm.bias, 0, channel, column, cells_[step].bias);
      });
    }
    row_group_.init_barriers();

    if (kStorage != kAnyType && op_.columns == kRegisterColumns * plan_.lanes() * plan_.warps * plan_.ctas)
      row_loop<true>();
    else
      row_loop<false>();

    if constexpr (Program::kComputesWgrad) {
      float2* sums = plan_.sums + (first_ - plan_.iters * plan_.iter_elements);
      for_each_predicate(
          [&](int step, VecPredicate<kCount> pred) { store_sums<false>(sums + step * stride(), pred, sums_[step]); });
    }
  }

  __device__ __forceinline__ int64_t index() const { return exists() ? row_ : 0; }
  __device__ __forceinline__ bool is_leader() const {
    return exists() && row_group_.lane() == 0 && row_group_.warp() == 0;
  }
  __device__ __forceinline__ bool any(bool vote) const { return __any_sync(kAllLanes, vote); }

  // Only rows that fit one warp are marked, so the segment is the whole row.
  __device__ __forceinline__ void mark(int64_t column) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) cells_[step].marked = int(column) - at_ - step * stride();
  }

  __device__ __forceinline__ float max() {
    Terms<float, 1> highest{Max::kIdentity};
    if (kStorage != kAnyType && !is_ragged()) {
      VecMax<kStorage> packed;
      for_each_predicate([&](int step, VecPredicate<kCount>) { packed.add(raw_[step]); });
      highest[0] = packed.result();
    } else {
      for_each_predicate([&](int step, VecPredicate<kCount> pred) {
        reduce_vec<Max>(highest, warp_uniform(pred), [&](int i) { return terms(cells_[step].x[i]); });
      });
    }
    return row_group_.template reduce<Max>(highest)[0];
  }

  template <class F>
  __device__ __forceinline__ TermsOf<F> sum(F f) {
    TermsOf<F> totals{};
    for_each_predicate([&](int step, VecPredicate<kCount> pred) {
      const Cells<kCount> cells = cells_at(step);
      reduce_vec<Sum>(totals, warp_uniform(pred), [&](int i) { return f(cells[i]); });
    });
    return row_group_.template reduce<Sum>(totals);
  }

  // The kept values overwrite x.
  template <class F>
  __device__ __forceinline__ float sum_and_keep(F f) {
    Terms<float, 1> total{};
    for_each_predicate([&](int step, VecPredicate<kCount> pred) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) cells_[step].x[i] = f(cells_[step][i]);
      reduce_vec<Sum>(total, warp_uniform(pred), [&](int i) { return terms(cells_[step].x[i]); });
    });
    return row_group_.template reduce<Sum>(total)[0];
  }

  template <class F, class G>
  __device__ __forceinline__ void write_kept(F, G g) const {
    write([g](Cell<float> cell) { return g(cell, cell.x); });
  }

  template <class F>
  __device__ __forceinline__ void write(F f) const {
    if (!exists()) return;
    for_each_predicate([&](int step, VecPredicate<kCount> pred) {
      write_vec<kStorage>(op_.out, first_ + step * stride(), pred, [&](int i) { return f(cells_[step][i]); });
    });
  }

  // The elements of a partial vector that lie outside the row are summed too, but those sums are never stored.
  template <class F>
  __device__ __forceinline__ void write_with_wgrad(F f) {
    if (!exists()) return;
    for_each_predicate([&](int step, VecPredicate<kCount> pred) {
      const Cells<kCount> cells = cells_at(step);
      write_vec<kStorage>(op_.out, first_ + step * stride(), pred, [&](int i) {
        const auto results = f(cells[i]);
        float2& sums = sums_[step][i];
        sums = {fmaf(cells.dy[i], results[1], sums.x), sums.y + cells.dy[i]};
        return results[0];
      });
    });
  }

 private:
  static constexpr int kCount = vec_length(kStorage), kSteps = kRegisterColumns / kCount;
  static constexpr uint32_t kWhole = (1 << kCount) - 1;
  static constexpr int kStages = prefetch_stages(kStorage, 1 + Program::kReadsDy, Program::kComputesWgrad);
  // The wgrad sums leave no registers for the row, so each pass reads the row again from smem.
  static constexpr bool kRereads = Program::kComputesWgrad;

  // The loop is compiled twice. With kFull every thread has kSteps whole vectors, and no pass branches. A row group
  // that has run out of rows still takes part in the reductions, on stale data, and stores nothing.
  template <bool kFull>
  __device__ __forceinline__ void row_loop() {
    is_full_ = kFull, stage_ = 0, row_ = row_group_.index();
#pragma unroll 1
    for (iter_ = 0; iter_ < plan_.iters; ++iter_, row_ += plan_.row_groups, first_ += plan_.iter_elements) {
      ptx::cp_async_wait_group<kStages - 1>();
      if constexpr (kRereads) {
        Program::run(op_, *this);
      } else {
        for_each_predicate([&](int step, VecPredicate<kCount>) {
          if constexpr (kStorage != kAnyType) raw_[step] = x_.raw(stage_ + step);
          read(step, cells_[step]);
        });
      }
      fetch(iter_ + kStages, stage_, first_ + kStages * plan_.iter_elements);
      if constexpr (!kRereads) Program::run(op_, *this);
      stage_ = stage_ == (kStages - 1) * plan_.steps ? 0 : stage_ + plan_.steps;
    }
    is_full_ = false;
  }

  __device__ __forceinline__ int stride() const { return kCount << plan_.lane_bits; }
  __device__ __forceinline__ bool exists() const { return iter_ < iters_; }
  __device__ __forceinline__ bool is_ragged() const { return !is_full_ && is_ragged_; }

  // Makes `is_whole` uniform across the warp, because masking a whole vector costs less than divergence.
  __device__ __forceinline__ VecPredicate<kCount> warp_uniform(VecPredicate<kCount> pred) const {
    return {pred.at, pred.length, !is_ragged(), pred.bits};
  }

  __device__ __forceinline__ void read(int step, Cells<kCount>& cells) const {
    x_.read(stage_ + step, cells.x);
    if constexpr (Program::kReadsDy) dy_.read(stage_ + step, cells.dy);
  }

  __device__ __forceinline__ Cells<kCount> cells_at(int step) const {
    Cells<kCount> cells = cells_[step];
    if constexpr (kRereads) read(step, cells);
    return cells;
  }

  // Calls body(step, pred) for each of this thread's vectors.
  template <class Body>
  __device__ __forceinline__ void for_each_predicate(Body body) const {
#pragma unroll
    for (int step = 0; step < kSteps && (is_full_ || step < steps_); ++step) {
      const uint32_t bits = masks_ >> step * kCount & kWhole;
      body(step, VecPredicate<kCount>{at_ + step * stride(), length_, is_full_ || bits == kWhole, bits});
    }
  }

  __device__ __forceinline__ void fetch(int iter, int stage, int64_t first) const {
    const auto copy = [&](int step, VecPredicate<kCount> pred) {
      x_.fetch(stage + step, first + step * stride(), pred, overwrites<Program>(op_));
      if constexpr (Program::kReadsDy) dy_.fetch(stage + step, first + step * stride(), pred);
    };
    if (iter < iters_ && is_ragged())
      for_each_predicate(copy);
    else if (iter < iters_)
      for_each_predicate([&](int step, VecPredicate<kCount> pred) { copy(step, {pred.at, pred.length, true}); });
    ptx::cp_async_commit_group();
  }

  const RowwiseOp& op_;
  const RowPlan& plan_;
  RowGroup& row_group_;
  const SmemVecs<kStorage> x_, dy_;
  int64_t first_;         // The flat index at which this thread's first vector of the row begins.
  int at_, length_;       // These mean what they do in RowSegment.
  int steps_;             // How many vectors this thread has in a row. It may be negative, which means none.
  uint32_t masks_ = 0;    // The masks of this thread's vectors, kCount bits each.
  bool is_ragged_;        // Whether any lane of this warp has a partial vector.
  bool is_full_ = false;  // The compiler knows this value in each copy of row_loop.
  int iter_, iters_;
  int stage_;  // The first slot of the current row's stage.
  int64_t row_;
  Vec<kStorage, kCount> raw_[kSteps] = {};  // A 16-bit x before widening, for the packed maximum.
  Cells<kCount> cells_[kSteps] = {};
  float2 sums_[kSteps][kCount] = {};
};

}  // namespace mixprec::cuda
