// Pairwise sums along the contiguous axis. Segments lie side by side in a buffer in L1, each padded to a power of two,
// and each level of their trees is one sweep over it.
#include "cpu/reduce/pairwise_sum.hpp"
#include "cpu/runtime/thread_pool.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

constexpr int kBuffered = 1 << kRowShift;

// For lane i, the last lane of the left half of the aligned 2 * kHalf lanes that contain i.
template <int kHalf>
constexpr int left_total(int i) {
  return i / (2 * kHalf) * 2 * kHalf + kHalf - 1;
}

template <class Adder>
class SegmentBuffer : SimdAdder<Adder> {
  using Base = SimdAdder<Adder>;
  using Base::pass, Base::kWidth;
  using typename Base::Scalar, typename Base::Vector;

 public:
  // Takes segments [first, first + count), numbered through all rows. `count` exceeds 1 only if each is a whole row.
  SegmentBuffer(const SumPass& pass, Adder adder, int64_t first, int count)
      : Base{pass, adder},
        first_(first),
        count_(count),
        row_(first / pass.segments()),
        segment_(first % pass.segments()) {}

  template <DType kSource, bool kTracksRange>
  bool run() {
    if (!fill<kSource, kTracksRange>()) return false;
    pass.is_scan ? scan() : reduce();
    return true;
  }

 private:
  // Returns the Philox counters of the elements that `fill` put at i + lane * step in the buffer.
  MIXPREC_INLINE auto counters(int i, int step) const {
    return [this, i, step](int lane) {
      const int at = i + lane * step, shift = pass.segment_shift;
      return pass.counter_of(row_ + (at >> shift), start_ + (at & ((1 << shift) - 1)), 0);
    };
  }

  template <DType kSource, bool kTracksRange>
  bool fill() {
    constexpr int kBytes = size_of(kSource);
    const bool squares = pass.op.result == SumOp::kNorm && pass.shift == 0;
    // Rows whose length is a power of two need no padding, so they are read as one contiguous range.
    const bool dense = length_ == pitch_;
    const int pieces = dense ? 1 : count_, length = dense ? count_ * length_ : length_;
    const int pitch = dense ? length : pitch_, whole = length - kLanes + 1;
    const char* from = pass.source.data + (row_ * pass.length + start_) * kBytes;
    const char* const end = pass.source.data + pass.op.outer * pass.length * kBytes;
    BitsOf<Vector> lanes;
    for (int lane = 0; lane < kWidth; ++lane) lanes[lane] = lane;

    RangeTracker range;
    for (int piece = 0, at = 0; piece < pieces; ++piece, at += pitch, from += length * kBytes) {
      const auto put = [&](int i, Vector x) __attribute__((always_inline)) {
        if (kTracksRange) range.add(x);
        store(buffer_ + at + i, this->term(x, squares, counters(at + i, 1)));
      };
      int i = 0;
      for (; i < whole; i += kWidth) {
        __builtin_prefetch(from + (i + kBuffered) * kBytes, 0, 2);
        put(i, this->template load_partial<kSource>(from + i * kBytes, kLanes));
      }
      for (; i < pitch; i += kWidth) {
        const Vector x = this->template load_partial<kSource>(from + i * kBytes, (end - from) / kBytes - i);
        put(i, lanes < length - i ? x : Vector{});
      }
    }
    memset(buffer_ + count_ * pitch_, 0, 2 * kVectorBytes);
    return !kTracksRange || range.float32_suffices();
  }

  void reduce() {
    for (int half = 1, left = count_ * pitch_; half < pitch_; half *= 2, left /= 2)
      for (int i = 0; i < left; i += 2 * kWidth) {
        const Vector a = load<Vector>(buffer_ + i), b = load<Vector>(buffer_ + i + kWidth);
        // Only float64 lanes draw random bits, and combine_pairs keeps those lanes in order.
        const auto add = [&](Vector even, Vector odd) __attribute__((always_inline)) {
          return this->add(even, odd, counters((i + 1) * half, 2 * half));
        };
        store(buffer_ + i / 2, combine_pairs(a, b, add));
      }
    this->put_totals(first_, buffer_, count_);
  }

  template <int kHalf = 1>
  MIXPREC_INLINE Vector scan_lanes(Vector sums, int i) const {
    if constexpr (kHalf < kWidth) {
      if (kHalf >= pitch_) return sums;
      BitsOf<Vector> is_right;
      for (int lane = 0; lane < kWidth; ++lane) is_right[lane] = lane & kHalf;
      const auto counter = [&](int lane) { return counters(i, 1)(lane & -kHalf); };
      const Vector added = this->add(shuffle<left_total<kHalf>>(sums, sums), sums, counter);
      return scan_lanes<2 * kHalf>(is_right != 0 ? added : sums, i);
    } else {
      return sums;
    }
  }

  void scan() {
    const int size = count_ * pitch_;
    const auto add_to = [&](int begin, int end, Scalar left, auto counter) {
      for (int i = begin; i < end; i += kWidth)
        store(buffer_ + i, this->add(splat<Vector>(left), load<Vector>(buffer_ + i), counter));
    };
    for (int i = 0; i < size; i += kWidth) store(buffer_ + i, scan_lanes(load<Vector>(buffer_ + i), i));
    for (int half = kWidth; half < pitch_; half *= 2)
      for (int i = half; i < size; i += 2 * half) add_to(i, i + half, buffer_[i - 1], counters(i, 0));
    pass.for_each_subtree(row_, segment_, 0, [&](int64_t position, int64_t right) {
      const Scalar left = reinterpret_cast<const Scalar*>(pass.subtrees)[position];
      add_to(0, size, left, [&](int) { return pass.counter_of(row_, right, 0); });
    });
    for (int row = 0; row < count_; ++row)
      for (int i = 0; i < length_; i += kWidth)
        this->put_running((row_ + row) * pass.length + start_ + i, load<Vector>(buffer_ + row * pitch_ + i),
                          length_ - i);
  }

  const int64_t first_;
  const int count_;
  const int64_t row_, segment_, start_ = segment_ << this->pass.segment_shift;
  const int pitch_ = 1 << this->pass.segment_shift, length_ = min<int64_t>(pitch_, this->pass.length - start_);
  alignas(64) Scalar buffer_[kBuffered + 2 * kWidth];
};

void sum_segments(const SumPass& pass, int64_t first, int count) {
  visit_adder(pass, [&]<DType kSource, bool kTracksRange, class Adder>(Adder adder) {
    return SegmentBuffer<Adder>(pass, adder, first, count).template run<kSource, kTracksRange>();
  });
}

}  // namespace

void sum_rows(const SumPass& pass) {
  const int64_t per_buffer = kBuffered >> pass.segment_shift;
  parallel_for(pass.op.outer * pass.segments(), kTaskElements >> pass.segment_shift, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += per_buffer)
      sum_segments(pass, first, min(per_buffer, end - first));
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
