// A row of numerics/rowwise/row.hpp that is held in registers as float32.
//
// A team lives for the whole launch, and each thread has the same columns in all of its rows. So it finds its place
// and reads its weights once, and sums their gradients in registers. The next rows arrive meanwhile in a ring in shared
// memory.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/rowwise/row_group.cuh"
#include "cuda/rowwise/weights.cuh"

namespace mixprec::cuda {

template <class Program, DType kStorage>
class HeldRow {
 public:
  __device__ __forceinline__ HeldRow(const RowwiseOp& op, const RowPlan& plan, Team& team, char* memory)
      : op_(op),
        plan_(plan),
        team_(team),
        x_(memory, op.x, kStages * plan.steps),
        dy_(x_.end(), op.dy, kStages * plan.steps) {}

  __device__ __forceinline__ void run() {
    const int64_t team = team_.index(), start = team * op_.columns;
    const auto stretch = Stretch<kCount>::of(plan_, team_.warp(), start & plan_.shift_mask, team_.lane(), 0,
                                             team < plan_.teams ? op_.columns : 0);
    at_ = stretch.at, length_ = stretch.length, first_ = start + stretch.first + at_;
    steps_ = (length_ - at_ + stride() - 1) / kCount >> plan_.lane_bits;
    bool has_partial = false;
#pragma unroll
    for (int step = 0; step < kSteps && step < steps_; ++step) {
      const uint32_t bits = Spot<kCount>{at_ + step * stride(), length_}.bits;
      masks_ |= bits << step * kCount, has_partial |= bits != kWhole;
    }
    is_ragged_ = __any_sync(kAllLanes, has_partial);
    turns_ = team >= plan_.teams ? 0 : plan_.turns - (team + (plan_.turns - 1) * plan_.teams >= op_.rows);
#pragma unroll 1
    for (int turn = 0; turn < kStages; ++turn) fetch(turn, turn * plan_.steps, first_ + turn * plan_.turn_elements);
    if constexpr (Program::kHasWeights) {
      for_each_spot([&](int step, Spot<kCount> spot) {
        const int64_t channel = first_channel(plan_, team), column = stretch.first + spot.at;
        load_parameters(op_, plan_, op_.norm.weight, 1, channel, column, cells_[step].weight);
        load_parameters(op_, plan_, op_.norm.bias, 0, channel, column, cells_[step].bias);
      });
    }
    team_.assemble();

    if (kStorage != kAnyType && op_.columns == kHeldColumns * plan_.lanes() * plan_.warps * plan_.blocks)
      take_turns<true>();
    else
      take_turns<false>();

    if constexpr (Program::kGathers) {
      float2* sums = plan_.sums + (first_ - plan_.turns * plan_.turn_elements);
      for_each_spot([&](int step, Spot<kCount> spot) { store_sums<false>(sums + step * stride(), spot, sums_[step]); });
    }
  }

  __device__ __forceinline__ int64_t index() const { return exists() ? row_ : 0; }
  __device__ __forceinline__ bool leads() const { return exists() && team_.lane() == 0 && team_.warp() == 0; }
  __device__ __forceinline__ bool any(bool wish) const { return __any_sync(kAllLanes, wish); }

  // Only rows that fit a warp are marked, so the stretch is the row.
  __device__ __forceinline__ void mark(int64_t column) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) cells_[step].marked = int(column) - at_ - step * stride();
  }

  __device__ __forceinline__ float max() {
    Terms<float, 1> most{Max::kIdentity};
    if (kStorage != kAnyType && !is_ragged()) {
      ChunkMax<kStorage> packed;
      for_each_spot([&](int step, Spot<kCount>) { packed.add(raw_[step]); });
      most[0] = packed.result();
    } else {
      for_each_spot([&](int step, Spot<kCount> spot) {
        fold_chunk<Max>(most, in_step(spot), [&](int i) { return terms(cells_[step].x[i]); });
      });
    }
    return team_.template fold<Max>(most)[0];
  }

  template <class F>
  __device__ __forceinline__ TermsOf<F> sum(F f) {
    TermsOf<F> totals{};
    for_each_spot([&](int step, Spot<kCount> spot) {
      const Cells<kCount> cells = cells_at(step);
      fold_chunk<Sum>(totals, in_step(spot), [&](int i) { return f(cells[i]); });
    });
    return team_.template fold<Sum>(totals);
  }

  // The values are kept in x's place.
  template <class F>
  __device__ __forceinline__ float sum_and_keep(F f) {
    Terms<float, 1> total{};
    for_each_spot([&](int step, Spot<kCount> spot) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) cells_[step].x[i] = f(cells_[step][i]);
      fold_chunk<Sum>(total, in_step(spot), [&](int i) { return terms(cells_[step].x[i]); });
    });
    return team_.template fold<Sum>(total)[0];
  }

  template <class F, class G>
  __device__ __forceinline__ void write_kept(F, G g) const {
    write([g](Cell<float> cell) { return g(cell, cell.x); });
  }

  template <class F>
  __device__ __forceinline__ void write(F f) const {
    if (!exists()) return;
    for_each_spot([&](int step, Spot<kCount> spot) {
      write_chunk<kStorage>(op_.out, first_ + step * stride(), spot, [&](int i) { return f(cells_[step][i]); });
    });
  }

  // What a partial chunk has outside the row is summed too, and never stored.
  template <class F>
  __device__ __forceinline__ void write_and_gather(F f) {
    if (!exists()) return;
    for_each_spot([&](int step, Spot<kCount> spot) {
      const Cells<kCount> cells = cells_at(step);
      write_chunk<kStorage>(op_.out, first_ + step * stride(), spot, [&](int i) {
        const auto results = f(cells[i]);
        float2& sums = sums_[step][i];
        sums = {fmaf(cells.dy[i], results[1], sums.x), sums.y + cells.dy[i]};
        return results[0];
      });
    });
  }

 private:
  static constexpr int kCount = chunk_length(kStorage), kSteps = kHeldColumns / kCount;
  static constexpr uint32_t kWhole = (1 << kCount) - 1;
  static constexpr int kStages = held_stages(kStorage, 1 + Program::kReadsDy, Program::kGathers);
  // The sums leave no registers for the row itself, which then stays in the ring through its passes.
  static constexpr bool kRereads = Program::kGathers;

  // The loop is compiled twice. With kFull every thread has kSteps whole chunks, and no pass branches.
  // A team that has run out of rows folds whatever is in its ring, and stores nothing.
  template <bool kFull>
  __device__ __forceinline__ void take_turns() {
    is_full_ = kFull, stage_ = 0, row_ = team_.index();
#pragma unroll 1
    for (turn_ = 0; turn_ < plan_.turns; ++turn_, row_ += plan_.teams, first_ += plan_.turn_elements) {
      ptx::cp_async_wait_group<kStages - 1>();
      if constexpr (kRereads) {
        Program::run(op_, *this);
      } else {
        for_each_spot([&](int step, Spot<kCount>) {
          if constexpr (kStorage != kAnyType) raw_[step] = x_.raw(stage_ + step);
          read(step, cells_[step]);
        });
      }
      fetch(turn_ + kStages, stage_, first_ + kStages * plan_.turn_elements);
      if constexpr (!kRereads) Program::run(op_, *this);
      stage_ = stage_ == (kStages - 1) * plan_.steps ? 0 : stage_ + plan_.steps;
    }
    is_full_ = false;
  }

  __device__ __forceinline__ int stride() const { return kCount << plan_.lane_bits; }
  __device__ __forceinline__ bool exists() const { return turn_ < turns_; }
  __device__ __forceinline__ bool is_ragged() const { return !is_full_ && is_ragged_; }

  // Masking a whole chunk costs less than a warp that diverges.
  __device__ __forceinline__ Spot<kCount> in_step(Spot<kCount> spot) const {
    return {spot.at, spot.length, !is_ragged(), spot.bits};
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

  // Calls body(step, spot) for this thread's chunks.
  template <class Body>
  __device__ __forceinline__ void for_each_spot(Body body) const {
#pragma unroll
    for (int step = 0; step < kSteps && (is_full_ || step < steps_); ++step) {
      const uint32_t bits = masks_ >> step * kCount & kWhole;
      body(step, Spot<kCount>{at_ + step * stride(), length_, is_full_ || bits == kWhole, bits});
    }
  }

  __device__ __forceinline__ void fetch(int turn, int stage, int64_t first) const {
    const auto copy = [&](int step, Spot<kCount> spot) {
      x_.fetch(stage + step, first + step * stride(), spot, overwrites<Program>(op_));
      if constexpr (Program::kReadsDy) dy_.fetch(stage + step, first + step * stride(), spot);
    };
    if (turn < turns_ && is_ragged())
      for_each_spot(copy);
    else if (turn < turns_)
      for_each_spot([&](int step, Spot<kCount> spot) { copy(step, {spot.at, spot.length, true}); });
    ptx::cp_async_commit_group();
  }

  const RowwiseOp& op_;
  const RowPlan& plan_;
  Team& team_;
  const Slots<kStorage> x_, dy_;
  int64_t first_;         // The element with which this thread's first chunk of the row begins.
  int at_, length_;       // As in a Stretch.
  int steps_;             // This thread's chunks in a row, if that is above zero.
  uint32_t masks_ = 0;    // Those of its chunks, one after another.
  bool is_ragged_;        // Whether any lane of this warp has a partial chunk.
  bool is_full_ = false;  // Known as it is compiled.
  int turn_, turns_;
  int stage_;  // The first slot of this turn's row.
  int64_t row_;
  Vec<kStorage, kCount> raw_[kSteps] = {};  // A 16-bit x as it is stored.
  Cells<kCount> cells_[kSteps] = {};
  float2 sums_[kSteps][kCount] = {};
};

}  // namespace mixprec::cuda
