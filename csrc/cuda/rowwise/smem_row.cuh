// A row of numerics/rowwise/row.hpp that lies in shared memory as it is stored, and is widened afresh in each pass.
//
// cp.async has the whole row in flight at once and takes no registers, so one small loop serves every length. Blocks
// are short-lived, and several share an SM. Where a row has more than one window, each pass begins with the window
// that the last pass ended on.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/rowwise/row_group.cuh"
#include "cuda/rowwise/weights.cuh"

namespace mixprec::cuda {

template <class Program, DType kStorage, RowKind kKind>
class StagedRow {
 public:
  __device__ __forceinline__ StagedRow(const RowwiseOp& op, const RowPlan& plan, Team& team, char* memory)
      : op_(op), plan_(plan), team_(team), x_(memory, op.x, plan.steps), dy_(x_.end(), op.dy, plan.steps) {}

  __device__ __forceinline__ void run() {
    const int turns = kKind == RowKind::kStagedByColumn ? plan_.turns : 1;
    for (int turn = 0; turn < turns; ++turn) {
      const int64_t row = team_.index() + turn * plan_.teams;
      exists_ = team_.index() < plan_.teams && row < op_.rows;
      index_ = exists_ ? row : 0;
      window_ = 0;
      fetch();
      if (turn == 0) team_.assemble();
      Program::run(op_, *this);
    }
  }

  __device__ __forceinline__ int64_t index() const { return index_; }
  __device__ __forceinline__ bool leads() const { return exists_ && team_.lane() == 0 && team_.warp() == 0; }
  __device__ __forceinline__ bool any(bool wish) const { return __any_sync(kAllLanes, wish); }
  __device__ __forceinline__ void mark(int64_t column) { marked_ = column; }

  __device__ __forceinline__ float max() {
    Terms<float, 1> most{Max::kIdentity};
    ChunkMax<kStorage> packed;
    for_each_stretch<false>([&](const Stretch<kCount>& stretch, int64_t) {
      for_each_spot<4>(stretch, [&](int step, Spot<kCount> spot) {
        if (kStorage != kAnyType && spot.is_whole) {
          packed.add(x_.raw(step));
        } else {
          float x[kCount];
          x_.read(step, x);
          fold_chunk<Max>(most, spot, [&](int i) { return terms(x[i]); });
        }
      });
    });
    if constexpr (kStorage != kAnyType) most[0] = Max::of(most[0], packed.result());
    return team_.template fold<Max>(most)[0];
  }

  template <class F>
  __device__ __forceinline__ TermsOf<F> sum(F f) {
    constexpr int kSize = TermsOf<F>::kSize;
    constexpr bool kWeighted = Program::kGathers;  // Only a norm's gradient has weighted sums.
    TermsOf<F> totals{};
    for_each_stretch<kWeighted>([&](const Stretch<kCount>& stretch, int64_t channel) {
      TermsOf<F> some{};
      for_each_chunk<kWeighted>(stretch, channel, [&](Spot<kCount> spot, const Cells<kCount>& cells) {
        fold_chunk<Sum>(some, spot, [&](int i) { return f(cells[i]); });
      });
#pragma unroll
      for (int t = 0; t < kSize; ++t) totals[t] += some[t];
    });
    return team_.template fold<Sum>(totals);
  }

  // An exponential costs less than a place to keep it.
  template <class F>
  __device__ __forceinline__ float sum_and_keep(F f) {
    return sum([f](Cell<float> cell) { return terms(f(cell)); })[0];
  }

  template <class F, class G>
  __device__ __forceinline__ void write_kept(F f, G g) {
    write([f, g](Cell<float> cell) { return g(cell, f(cell)); });
  }

  template <class F>
  __device__ __forceinline__ void write(F f) {
    for_each_stretch<true>([&](const Stretch<kCount>& stretch, int64_t channel) {
      for_each_chunk<true>(stretch, channel, [&](Spot<kCount> spot, const Cells<kCount>& cells) {
        write_chunk<kStorage>(op_.out, start() + stretch.first + spot.at, spot, [&](int i) { return f(cells[i]); });
      });
    });
  }

  template <class F>
  __device__ __forceinline__ void write_and_gather(F f) {
    for_each_stretch<true>([&](const Stretch<kCount>& stretch, int64_t channel) {
      Terms<float, 2> totals{};
      for_each_chunk<true>(stretch, channel, [&](Spot<kCount> spot, const Cells<kCount>& cells) {
        float2 sums[kCount];
        write_chunk<kStorage>(op_.out, start() + stretch.first + spot.at, spot, [&](int i) {
          const auto results = f(cells[i]);
          sums[i] = {cells.dy[i] * results[1], cells.dy[i]};
          return results[0];
        });
        if constexpr (kKind == RowKind::kStagedByChannel)
          fold_chunk<Sum>(totals, spot, [&](int i) { return terms(sums[i].x, sums[i].y); });
        else
          store_sums<true>(plan_.sums + team_.index() * op_.columns + stretch.first + spot.at, spot, sums);
      });
      if (kKind != RowKind::kStagedByChannel) return;
      totals = gather_terms<2>(fold_apart<Sum>(totals));
      const int slot = part() - plan_.by_part.quotient(channel * op_.norm.spatial + shift());
      if (team_.lane() == 0)
        plan_.sums[(index_ * plan_.group_channels + channel) * plan_.slots + slot] = {totals[0], totals[1]};
    });
  }

 private:
  static constexpr int kCount = chunk_length(kStorage);

  __device__ __forceinline__ int64_t start() const { return index_ * op_.columns; }
  __device__ __forceinline__ int shift() const { return start() & plan_.shift_mask; }
  __device__ __forceinline__ int64_t part() const { return int64_t(team_.warp()) * plan_.windows + window_; }

  __device__ __forceinline__ Stretch<kCount> stretch_of(int64_t begin, int64_t end) const {
    return Stretch<kCount>::of(plan_, part(), shift(), team_.lane(), begin, end);
  }

  // Calls body(step, spot) for the whole chunks, and then for a partial one at either end.
  template <int kUnrolled, class Body>
  __device__ __forceinline__ void for_each_spot(const Stretch<kCount>& stretch, Body body) const {
    const int stride = kCount << plan_.lane_bits;
    bool has_head = stretch.at < 0 && stretch.length > 0;
    int step = stretch.step + has_head, at = stretch.at + has_head * stride;
    if constexpr (kUnrolled > 1) {
#pragma unroll 1
      while (at <= stretch.length - kCount - (kUnrolled - 1) * stride) {
#pragma unroll
        for (int i = 0; i < kUnrolled; ++i, ++step, at += stride) body(step, Spot<kCount>{at, stretch.length, true});
      }
    }
#pragma unroll 1
    for (; at <= stretch.length - kCount; ++step, at += stride) body(step, Spot<kCount>{at, stretch.length, true});
#pragma unroll 1
    while (has_head || at < stretch.length) {
      body(has_head ? stretch.step : step, Spot<kCount>{has_head ? stretch.at : at, stretch.length, false});
      if (!has_head) break;
      has_head = false;
    }
  }

  __device__ __forceinline__ void fetch() {
    resident_ = stretch_of(0, exists_ ? op_.columns : 0);
    for_each_spot<4>(resident_, [&](int step, Spot<kCount> spot) {
      x_.fetch(step, start() + resident_.first + spot.at, spot, overwrites<Program>(op_));
      if constexpr (Program::kReadsDy) dy_.fetch(step, start() + resident_.first + spot.at, spot);
    });
    ptx::cp_async_commit_group();
  }

  // Calls body(stretch, channel) for this warp's columns. With kWeighted, long channels come one at a time, and
  // `channel` says which of the row's it is.
  template <bool kWeighted, class Body>
  __device__ __forceinline__ void for_each_stretch(Body body) {
    for (int left = plan_.windows;;) {
      ptx::cp_async_wait_group<0>();
      if constexpr (kWeighted && kKind == RowKind::kStagedByChannel) {
        const int64_t spatial = op_.norm.spatial, end = resident_.first + resident_.length;
        if (resident_.length > 0)
          for (int64_t channel = plan_.by_spatial.quotient(resident_.first); channel * spatial < end; ++channel)
            body(stretch_of(channel * spatial, (channel + 1) * spatial), channel);
      } else {
        body(resident_, 0);
      }
      if (--left == 0) return;
      window_ = window_ + 1 == plan_.windows ? 0 : window_ + 1;
      fetch();
    }
  }

  // Calls body(spot, cells).
  template <bool kWeighted, class Body>
  __device__ __forceinline__ void for_each_chunk(const Stretch<kCount>& stretch, int64_t channel, Body body) const {
    Cells<kCount> cells{};
    if constexpr (kWeighted && kKind != RowKind::kStaged) channel += first_channel(plan_, index_);
    if constexpr (kWeighted && kKind == RowKind::kStagedByChannel) {
      const float weight = op_.norm.weight.data ? value_at(op_.norm.weight, channel) : 1;
      const float bias = op_.norm.bias.data ? value_at(op_.norm.bias, channel) : 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) cells.weight[i] = weight, cells.bias[i] = bias;
    }
    const int marked = mixprec::max<int64_t>(min<int64_t>(marked_ - stretch.first, INT32_MAX / 2), -kCount);
    for_each_spot<kKind == RowKind::kStaged ? 2 : 1>(stretch, [&](int step, Spot<kCount> spot) {
      if constexpr (kWeighted && kKind == RowKind::kStagedByColumn) {
        load_parameters(op_, plan_, op_.norm.weight, 1, channel, stretch.first + spot.at, cells.weight);
        load_parameters(op_, plan_, op_.norm.bias, 0, channel, stretch.first + spot.at, cells.bias);
      }
      x_.read(step, cells.x);
      if constexpr (Program::kReadsDy) dy_.read(step, cells.dy);
      cells.marked = marked - spot.at;
      body(spot, cells);
    });
  }

  const RowwiseOp& op_;
  const RowPlan& plan_;
  Team& team_;
  const Slots<kStorage> x_, dy_;
  bool exists_;
  int64_t index_, marked_ = -1;
  int window_;
  Stretch<kCount> resident_;
};

}  // namespace mixprec::cuda
