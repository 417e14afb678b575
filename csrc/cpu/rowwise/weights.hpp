// A norm's weights and the partial sums of their gradients (wgrad), laid out by column or by channel.
//
// Each layout cuts a row into pieces of at most kRun columns. No two tasks add to the same partial sum, and the partial
// sums are added in order, so the gradients do not depend on the number of threads.
#pragma once

#include "cpu/rowwise/floats.hpp"
#include "cpu/runtime/thread_pool.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

struct Piece {
  int64_t first;  // The piece's first column.
  int count;
};

// The layout for programs that have no weights.
class NoWeights {
 public:
  struct Part {
    MIXPREC_INLINE void fill(Cell<F32>&, int) const {}
  };

  NoWeights(const RowwiseOp& op, bool) : columns_(op.columns) {}

  int64_t task_rows() const { return ceil_div(kTaskElements, columns_); }
  bool has_whole_vectors() const { return columns_ % kLanes == 0; }
  MIXPREC_INLINE int64_t pieces() const { return ceil_div(columns_, kRun); }
  MIXPREC_INLINE Piece piece(int64_t i) const { return {i * kRun, int(min<int64_t>(kRun, columns_ - i * kRun))}; }
  MIXPREC_INLINE Part part(int64_t, int64_t, int64_t) const { return {}; }

 private:
  int64_t columns_;
};

// The weight or the bias of each channel as float32, repeated `repeats` times.
class Parameters : public HeapArray<float> {
 public:
  Parameters(Elements given, float otherwise, int64_t channels, int64_t repeats) : HeapArray(channels * repeats) {
    if (given.data) widen(given, 0, channels, data());
    if (given.data && repeats == 1) return;
    for (int64_t channel = channels - 1; channel >= 0; --channel) {
      const float value = given.data ? data()[channel] : otherwise;
      for (int64_t i = 0; i < repeats; ++i) data()[channel * repeats + i] = value;
    }
  }
};

// gradient[c] = the sum over o and i of sums[o * stride + c * inner + i]
inline void reduce_partials(const float* sums, int64_t outer, int64_t stride, int64_t channels, int64_t inner,
                            float* gradient) {
  if (!gradient) return;
  constexpr int kWidth = 512;
  parallel_for(channels, kWidth, [=](int64_t begin, int64_t end) {
    double totals[kWidth] = {};
    for (int64_t o = 0; o < outer; ++o) {
      const float* from = sums + o * stride + begin * inner;
      if (inner == 1)
        for (int64_t c = 0; c < end - begin; ++c) totals[c] += from[c];
      else
        for (int64_t c = 0; c < end - begin; ++c)
          for (int64_t i = 0; i < inner; ++i) totals[c] += from[c * inner + i];
    }
    for (int64_t c = begin; c < end; ++c) gradient[c] = canonicalize_nan(float(totals[c - begin]));
  });
}

// The layout with a weight for each column. Each task has its own partial sums, one for each column of each norm group.
class ColumnWeights : public NoWeights {
 public:
  struct Part {
    const float *weight, *bias;
    float *dweight, *dbias;

    MIXPREC_INLINE void fill(Cell<F32>& cell, int i) const {
      cell.weight = load<F32>(weight + i), cell.bias = load<F32>(bias + i);
    }

    template <class TermsAt>
    MIXPREC_INLINE void accumulate_wgrad(int count, TermsAt terms_at) const {
      const auto add = [&](int i, I32 exists) {
        const auto next = terms_at(i);
        store(dweight + i, load<F32>(dweight + i) + (exists ? next[0] : F32{}));
        store(dbias + i, load<F32>(dbias + i) + (exists ? next[1] : F32{}));
      };
      int i = 0;
      for (; i + kLanes <= count; i += kLanes) add(i, ~I32{});
      if (i < count) add(i, lane_indices() < count - i);
    }
  };

  ColumnWeights(const RowwiseOp& op, bool computes_wgrad)
      : NoWeights(op, computes_wgrad),
        op_(op),
        stride_(round_up(op.norm.groups * op.columns, 16) + 16),
        task_rows_(max(NoWeights::task_rows(), computes_wgrad ? rows_per_partial() : 0)),
        partials_(computes_wgrad ? ceil_div(op.rows, task_rows_) : 0),
        weight_(op.norm.weight, 1, op.channels(), op.norm.spatial),
        bias_(op.norm.bias, 0, op.channels(), op.norm.spatial),
        sums_(2 * partials_ * stride_) {}

  int64_t task_rows() const { return task_rows_; }

  MIXPREC_INLINE Part part(int64_t task, int64_t row, int64_t piece) const {
    const int64_t at = (op_.norm.groups == 1 ? 0 : row % op_.norm.groups * op_.columns) + piece * kRun;
    float* sums = partials_ ? sums_.data() + 2 * task * stride_ + at : nullptr;
    return {weight_.data() + at, bias_.data() + at, sums, partials_ ? sums + stride_ : nullptr};
  }

  void write_gradients() const {
    reduce_partials(sums_.data(), partials_, 2 * stride_, op_.channels(), op_.norm.spatial, op_.norm.dweight);
    reduce_partials(sums_.data() + stride_, partials_, 2 * stride_, op_.channels(), op_.norm.spatial, op_.norm.dbias);
  }

 private:
  // A task takes enough rows that the partial sums stay small beside the data. There are at most 64 tasks, unless rows
  // are short.
  int64_t rows_per_partial() const {
    return max(32 * op_.norm.groups, ceil_div(op_.rows, max<int64_t>(64, (1 << 18) / stride_)));
  }

  const RowwiseOp& op_;
  int64_t stride_, task_rows_, partials_;
  Parameters weight_, bias_;
  HeapArray<float> sums_;
};

// The layout for long channels. A piece lies within one channel, and has its own partial sums of dweight and dbias.
class ChannelWeights {
 public:
  static constexpr int kShortestChannel = 32;

  struct Part {
    float weight, bias;
    float *dweight, *dbias;

    MIXPREC_INLINE void fill(Cell<F32>& cell, int) const {
      cell.weight = splat<F32>(weight), cell.bias = splat<F32>(bias);
    }

    template <class TermsAt>
    MIXPREC_INLINE void accumulate_wgrad(int count, TermsAt terms_at) const {
      const auto sums = reduce<Sum>(count, terms_at);
      *dweight = sums[0], *dbias = sums[1];
    }
  };

  ChannelWeights(const RowwiseOp& op, bool computes_wgrad)
      : op_(op),
        group_channels_(op.group_channels()),
        channel_pieces_(ceil_div(op.norm.spatial, kRun)),
        all_pieces_(computes_wgrad ? op.rows * pieces() : 0),
        weight_(op.norm.weight, 1, op.channels(), 1),
        bias_(op.norm.bias, 0, op.channels(), 1),
        sums_(2 * all_pieces_) {}

  int64_t task_rows() const { return ceil_div(kTaskElements, op_.columns); }
  bool has_whole_vectors() const { return op_.norm.spatial % kLanes == 0; }
  MIXPREC_INLINE int64_t pieces() const { return group_channels_ * channel_pieces_; }

  MIXPREC_INLINE Piece piece(int64_t i) const {
    const int64_t channel = channel_of(i), within = (i - channel * channel_pieces_) * kRun;
    return {channel * op_.norm.spatial + within, int(min<int64_t>(kRun, op_.norm.spatial - within))};
  }

  MIXPREC_INLINE Part part(int64_t, int64_t row, int64_t piece) const {
    const int64_t channel = row % op_.norm.groups * group_channels_ + channel_of(piece);
    float* sums = all_pieces_ ? sums_.data() + row * pieces() + piece : nullptr;
    return {weight_[channel], bias_[channel], sums, sums + all_pieces_};
  }

  void write_gradients() const {
    const int64_t samples = op_.rows / op_.norm.groups, stride = op_.norm.groups * pieces();
    reduce_partials(sums_.data(), samples, stride, op_.channels(), channel_pieces_, op_.norm.dweight);
    reduce_partials(sums_.data() + all_pieces_, samples, stride, op_.channels(), channel_pieces_, op_.norm.dbias);
  }

 private:
  MIXPREC_INLINE int64_t channel_of(int64_t piece) const {
    return channel_pieces_ == 1 ? piece : piece / channel_pieces_;
  }

  const RowwiseOp& op_;
  int64_t group_channels_, channel_pieces_, all_pieces_;
  Parameters weight_, bias_;
  HeapArray<float> sums_;
};

}  // namespace mixprec::cpu::MIXPREC_ISA
