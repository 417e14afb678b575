// A row of numerics/islands/row.hpp that is held in registers as float32.
//
// A team lives for the whole launch, and each thread has the same columns in all of its rows. So it finds its place
// and reads its weights once, and sums their gradients in registers. The next rows arrive meanwhile in a ring in shared
// memory.
#pragma once

#include "cuda/islands/team.cuh"
#include "cuda/islands/weights.cuh"

namespace mixprec::cuda {

template <class Program, Type kStorage>
class HeldRow {
 public:
  __device__ __forceinline__ HeldRow(const RowsOp& op, const RowPlan& plan, Team& team, char* memory)
      : op_(op), plan_(plan), team_(team), x_(memory, op.x), dy_(x_.end(kStages * plan.steps), op.dy) {}

  __device__ __forceinline__ void run() {
    const int64_t team = team_.index(), start = team * op_.columns;
    const auto stretch = Stretch<kCount>::of(plan_, team_.warp(), start & plan_.shift_mask, team_.lane(), 0,
                                             team < plan_.teams ? op_.columns : 0);
    at_ = stretch.at, length_ = stretch.length, first_ = start + stretch.first;
    turns_ = team >= plan_.teams ? 0 : plan_.turns - (team + (plan_.turns - 1) * plan_.teams >= op_.rows);
#pragma unroll 1
    for (int turn = 0; turn < kStages; ++turn) fetch(turn, first_ + turn * plan_.turn_elements);
    if constexpr (Program::kHasWeights) {
      for_each_spot(0, [&](int step, Spot<kCount> spot) {
        const int64_t channel = first_channel(plan_, team), column = stretch.first + spot.at;
        load_parameters(op_, plan_, op_.norm.weight, 1, channel, column, cells_[step].weight);
        load_parameters(op_, plan_, op_.norm.bias, 0, channel, column, cells_[step].bias);
      });
    }
    team_.assemble();

#pragma unroll 1
    for (turn_ = 0; turn_ < plan_.turns; ++turn_, first_ += plan_.turn_elements) {
      ptx::cp_async_wait_group<kStages - 1>();
      if constexpr (kRereads) {
        Program::run(op_, *this);
      } else {
        for_each_spot(turn_, [&](int step, Spot<kCount>) { read(step, cells_[step]); });
      }
      fetch(turn_ + kStages, first_ + kStages * plan_.turn_elements);
      if constexpr (!kRereads) Program::run(op_, *this);
    }

    if constexpr (Program::kGathers) {
      float2* sums = plan_.sums + (first_ - plan_.turns * plan_.turn_elements);
      for_each_spot(0, [&](int step, Spot<kCount> spot) { store_sums<false>(sums + spot.at, spot, sums_[step]); });
    }
  }

  __device__ __forceinline__ int64_t index() const { return turn_ < turns_ ? team_.index() + turn_ * plan_.teams : 0; }
  __device__ __forceinline__ bool leads() const { return turn_ < turns_ && team_.lane() == 0 && team_.warp() == 0; }
  __device__ __forceinline__ bool any(bool wish) const { return __any_sync(kAllLanes, wish); }

  // Only rows that fit a warp are marked, so the stretch is the row.
  __device__ __forceinline__ void mark(int64_t column) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) cells_[step].marked = int(column) - at_ - step * stride();
  }

  __device__ __forceinline__ float max() {
    Terms<float, 1> most{Max::kIdentity};
    for_each_spot(turn_, [&](int step, Spot<kCount> spot) {
      fold_chunk<Max>(most, spot, [&](int i) { return terms(cells_[step].x[i]); });
    });
    return team_.template fold<Max>(most)[0];
  }

  template <class F>
  __device__ __forceinline__ TermsOf<F> sum(F f) {
    TermsOf<F> totals{};
    for_each_spot(turn_, [&](int step, Spot<kCount> spot) {
      const Cells<kCount> cells = cells_at(step);
      fold_chunk<Sum>(totals, spot, [&](int i) { return f(cells[i]); });
    });
    return team_.template fold<Sum>(totals);
  }

  // The values are kept in x's place.
  template <class F>
  __device__ __forceinline__ float sum_and_keep(F f) {
    Terms<float, 1> total{};
    for_each_spot(turn_, [&](int step, Spot<kCount> spot) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) cells_[step].x[i] = f(cells_[step][i]);
      fold_chunk<Sum>(total, spot, [&](int i) { return terms(cells_[step].x[i]); });
    });
    return team_.template fold<Sum>(total)[0];
  }

  template <class F, class G>
  __device__ __forceinline__ void write_kept(F, G g) const {
    write([g](Cell<float> cell) { return g(cell, cell.x); });
  }

  template <class F>
  __device__ __forceinline__ void write(F f) const {
    for_each_spot(turn_, [&](int step, Spot<kCount> spot) {
      write_chunk<kStorage>(op_.out, first_, spot, [&](int i) { return f(cells_[step][i]); });
    });
  }

  // What a partial chunk has outside the row is summed too, and never stored.
  template <class F>
  __device__ __forceinline__ void write_and_gather(F f) {
    for_each_spot(turn_, [&](int step, Spot<kCount> spot) {
      const Cells<kCount> cells = cells_at(step);
      write_chunk<kStorage>(op_.out, first_, spot, [&](int i) {
        const auto results = f(cells[i]);
        float2& sums = sums_[step][i];
        sums = {fmaf(cells.dy[i], results[1], sums.x), sums.y + cells.dy[i]};
        return results[0];
      });
    });
  }

 private:
  static constexpr int kCount = chunk_length(kStorage), kSteps = kHeldColumns / kCount;
  static constexpr int kStages = held_stages(kStorage, 1 + Program::kReadsDy, Program::kGathers);
  // The sums leave no registers for the row itself, which then stays in the ring through its passes.
  static constexpr bool kRereads = Program::kGathers;

  __device__ __forceinline__ int stride() const { return kCount << plan_.lane_bits; }
  __device__ __forceinline__ int slot(unsigned turn, int step) const { return turn % kStages * plan_.steps + step; }

  __device__ __forceinline__ void read(int step, Cells<kCount>& cells) const {
    x_.read(slot(turn_, step), cells.x);
    if constexpr (Program::kReadsDy) dy_.read(slot(turn_, step), cells.dy);
  }

  __device__ __forceinline__ Cells<kCount> cells_at(int step) const {
    Cells<kCount> cells = cells_[step];
    if constexpr (kRereads) read(step, cells);
    return cells;
  }

  // Calls body(step, spot) for this thread's chunks, if its team has a row in that turn.
  template <class Body>
  __device__ __forceinline__ void for_each_spot(int turn, Body body) const {
    int at = at_ + (turn < turns_ ? 0 : 1 << 20);  // Past any stretch.
#pragma unroll
    for (int step = 0; step < kSteps && at < length_; ++step, at += stride()) {
      body(step, Spot<kCount>{at, length_, (step > 0 || at >= 0) && at <= length_ - kCount});
    }
  }

  __device__ __forceinline__ void fetch(int turn, int64_t first) const {
    for_each_spot(turn, [&](int step, Spot<kCount> spot) {
      x_.template fetch<Program::kMayOverwrite>(slot(turn, step), first, spot);
      if constexpr (Program::kReadsDy) dy_.template fetch<false>(slot(turn, step), first, spot);
    });
    ptx::cp_async_commit_group();
  }

  const RowsOp& op_;
  const RowPlan& plan_;
  Team& team_;
  const Slots<kStorage> x_, dy_;
  int64_t first_;    // The element with which this warp's stretch of the row begins.
  int at_, length_;  // As in a Stretch.
  int turn_, turns_;
  Cells<kCount> cells_[kSteps] = {};
  float2 sums_[kSteps][kCount] = {};
};

}  // namespace mixprec::cuda
