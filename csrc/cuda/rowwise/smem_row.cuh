// The row of numerics/rowwise/row.hpp, kept in smem in its stored dtype and widened again in each pass.
//
// cp.async has the whole row in flight at once and takes no registers, so one small loop serves every length. CTAs are
// short-lived, and several share an SM. If a row has more than one window, each pass begins with the window on which
// the previous pass ended, since that one is still in smem.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/rowwise/row_group.cuh"
#include "cuda/rowwise/weights.cuh"

namespace mixprec::cuda {

template <class Program, DType kStorage, RowKind kKind>
class SmemRow {
 public:
  __device__ __forceinline__ SmemRow(const RowwiseOp& op, const RowPlan& plan, RowGroup& row_group, char* smem)
      : op_(op), plan_(plan), row_group_(row_group), x_(smem, op.x, plan.steps), dy_(x_.end(), op.dy, plan.steps) {}

  __device__ __forceinline__ void run() {
    const int iters = kKind == RowKind::kSmemByColumn ? plan_.iters : 1;
    for (int iter = 0; iter < iters; ++iter) {
      const int64_t row = row_group_.index() + iter * plan_.row_groups;
      exists_ = row_group_.index() < plan_.row_groups && row < op_.rows;
      index_ = exists_ ? row : 0;
      window_ = 0;
      fetch();
      if (iter == 0) row_group_.init_barriers();
      Program::run(op_, *this);
    }
  }

  __device__ __forceinline__ int64_t index() const { return index_; }
  __device__ __forceinline__ bool is_leader() const {
    return exists_ && row_group_.lane() == 0 && row_group_.warp() == 0;
  }
  __device__ __forceinline__ bool any(bool vote) const { return __any_sync(kAllLanes, vote); }
  __device__ __forceinline__ void mark(int64_t column) { marked_ = column; }

  __device__ __forceinline__ float max() {
    Terms<float, 1> highest{Max::kIdentity};
    VecMax<kStorage> packed;
    for_each_segment<false>([&](const RowSegment<kCount>& segment, int64_t) {
      for_each_predicate<4>(segment, [&](int step, VecPredicate<kCount> pred) {
        if (kStorage != kAnyType && pred.is_whole) {
          packed.add(x_.raw(step));
        } else {
          float x[kCount];
          x_.read(step, x);
          reduce_vec<Max>(highest, pred, [&](int i) { return terms(x[i]); });
        }
      });
    });
    if constexpr (kStorage != kAnyType) highest[0] = Max::combine(highest[0], packed.result());
    return row_group_.template reduce<Max>(highest)[0];
  }

  template <class F>
  __device__ __forceinline__ TermsOf<F> sum(F f) {
    constexpr int kSize = TermsOf<F>::kSize;
    constexpr bool kWeighted = Program::kComputesWgrad;  // Only a norm's gradient has weighted sums.
    TermsOf<F> totals{};
    for_each_segment<kWeighted>([&](const RowSegment<kCount>& segment, int64_t channel) {
      TermsOf<F> some{};
      for_each_vec<kWeighted>(segment, channel, [&](VecPredicate<kCount> pred, const Cells<kCount>& cells) {
        reduce_vec<Sum>(some, pred, [&](int i) { return f(cells[i]); });
      });
#pragma unroll
      for (int t = 0; t < kSize; ++t) totals[t] += some[t];
    });
    return row_group_.template reduce<Sum>(totals);
  }

  // Nothing is kept, because recomputing an exponential costs less than storing it.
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
    for_each_segment<true>([&](const RowSegment<kCount>& segment, int64_t channel) {
      for_each_vec<true>(segment, channel, [&](VecPredicate<kCount> pred, const Cells<kCount>& cells) {
        write_vec<kStorage>(op_.out, start() + segment.first + pred.at, pred, [&](int i) { return f(cells[i]); });
      });
    });
  }

  template <class F>
  __device__ __forceinline__ void write_with_wgrad(F f) {
    for_each_segment<true>([&](const RowSegment<kCount>& segment, int64_t channel) {
      Terms<float, 2> totals{};
      for_each_vec<true>(segment, channel, [&](VecPredicate<kCount> pred, const Cells<kCount>& cells) {
        float2 sums[kCount];
        write_vec<kStorage>(op_.out, start() + segment.first + pred.at, pred, [&](int i) {
          const auto results = f(cells[i]);
          sums[i] = {cells.dy[i] * results[1], cells.dy[i]};
          return results[0];
        });
        if constexpr (kKind == RowKind::kSmemByChannel)
          reduce_vec<Sum>(totals, pred, [&](int i) { return terms(sums[i].x, sums[i].y); });
        else
          store_sums<true>(plan_.sums + row_group_.index() * op_.columns + segment.first + pred.at, pred, sums);
      });
      if (kKind != RowKind::kSmemByChannel) return;
      totals = all_gather_terms<2>(reduce_scatter<Sum>(totals));
      const int slot = part() - plan_.by_part.quotient(channel * op_.norm.spatial + shift());
      if (row_group_.lane() == 0)
        plan_.sums[(index_ * plan_.group_channels + channel) * plan_.wgrad_slots + slot] = {totals[0], totals[1]};
    });
  }

 private:
  static constexpr int kCount = vec_length(kStorage);

  __device__ __forceinline__ int64_t start() const { return index_ * op_.columns; }
  __device__ __forceinline__ int shift() const { return start() & plan_.shift_mask; }
  __device__ __forceinline__ int64_t part() const { return int64_t(row_group_.warp()) * plan_.windows + window_; }

  __device__ __forceinline__ RowSegment<kCount> segment_of(int64_t begin, int64_t end) const {
    return RowSegment<kCount>::of(plan_, part(), shift(), row_group_.lane(), begin, end);
  }

  // Calls body(step, pred) for the whole vectors, and then for a partial one at either end.
  template <int kUnrolled, class Body>
  __device__ __forceinline__ void for_each_predicate(const RowSegment<kCount>& segment, Body body) const {
    const int stride = kCount << plan_.lane_bits;
    bool has_head = segment.at < 0 && segment.length > 0;
    int step = segment.step + has_head, at = segment.at + has_head * stride;
    if constexpr (kUnrolled > 1) {
#pragma unroll 1
      while (at <= segment.length - kCount - (kUnrolled - 1) * stride) {
#pragma unroll
        for (int i = 0; i < kUnrolled; ++i, ++step, at += stride)
          body(step, VecPredicate<kCount>{at, segment.length, true});
      }
    }
#pragma unroll 1
    for (; at <= segment.length - kCount; ++step, at += stride)
      body(step, VecPredicate<kCount>{at, segment.length, true});
#pragma unroll 1
    while (has_head || at < segment.length) {
      body(has_head ? segment.step : step, VecPredicate<kCount>{has_head ? segment.at : at, segment.length, false});
      if (!has_head) break;
      has_head = false;
    }
  }

  __device__ __forceinline__ void fetch() {
    resident_ = segment_of(0, exists_ ? op_.columns : 0);
    for_each_predicate<4>(resident_, [&](int step, VecPredicate<kCount> pred) {
      x_.fetch(step, start() + resident_.first + pred.at, pred, overwrites<Program>(op_));
      if constexpr (Program::kReadsDy) dy_.fetch(step, start() + resident_.first + pred.at, pred);
    });
    ptx::cp_async_commit_group();
  }

  // Calls body(segment, channel) for this warp's columns. With kWeighted, each long channel is a segment of its own,
  // and `channel` is its index within the row.
  template <bool kWeighted, class Body>
  __device__ __forceinline__ void for_each_segment(Body body) {
    for (int left = plan_.windows;;) {
      ptx::cp_async_wait_group<0>();
      if constexpr (kWeighted && kKind == RowKind::kSmemByChannel) {
        const int64_t spatial = op_.norm.spatial, end = resident_.first + resident_.length;
        if (resident_.length > 0)
          for (int64_t channel = plan_.by_spatial.quotient(resident_.first); channel * spatial < end; ++channel)
            body(segment_of(channel * spatial, (channel + 1) * spatial), channel);
      } else {
        body(resident_, 0);
      }
      if (--left == 0) return;
      window_ = window_ + 1 == plan_.windows ? 0 : window_ + 1;
      fetch();
    }
  }

  // Calls body(pred, cells) for each of this thread's vectors in the segment.
  template <bool kWeighted, class Body>
  __device__ __forceinline__ void for_each_vec(const RowSegment<kCount>& segment, int64_t channel, Body body) const {
    Cells<kCount> cells{};
    if constexpr (kWeighted && kKind != RowKind::kSmem) channel += first_channel(plan_, index_);
    if constexpr (kWeighted && kKind == RowKind::kSmemByChannel) {
      const float weight = op_.norm.weight.data ? value_at(op_.norm.weight, channel) : 1;
      const float bias = op_.norm.bias.data ? value_at(op_.norm.bias, channel) : 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) cells.weight[i] = weight, cells.bias[i] = bias;
    }
    const int marked = mixprec::max<int64_t>(min<int64_t>(marked_ - segment.first, INT32_MAX / 2), -kCount);
    for_each_predicate<kKind == RowKind::kSmem ? 2 : 1>(segment, [&](int step, VecPredicate<kCount> pred) {
      if constexpr (kWeighted && kKind == RowKind::kSmemByColumn) {
        load_parameters(op_, plan_, op_.norm.weight, 1, channel, segment.first + pred.at, cells.weight);
        load_parameters(op_, plan_, op_.norm.bias, 0, channel, segment.first + pred.at, cells.bias);
      }
      x_.read(step, cells.x);
      if constexpr (Program::kReadsDy) dy_.read(step, cells.dy);
      cells.marked = marked - pred.at;
      body(pred, cells);
    });
  }

  const RowwiseOp& op_;
  const RowPlan& plan_;
  RowGroup& row_group_;
  const SmemVecs<kStorage> x_, dy_;
  bool exists_;
  int64_t index_, marked_ = -1;
  int window_;
  RowSegment<kCount> resident_;
};

}  // namespace mixprec::cuda
