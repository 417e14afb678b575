// A histogram of magnitudes by binade. Each task counts into its own tables, and adds them to the result atomically.
#include "cpu/kernel_table.hpp"
#include "cpu/runtime/atomics.hpp"
#include "cpu/runtime/scratch.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "cpu/simd/vec_io.hpp"
#include "numerics/stats.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

// A task is long enough to pay for clearing and adding up its tables, and short enough for 32-bit counts.
constexpr int64_t kMinTaskElements = 1 << 18, kMaxTaskElements = 1 << 24;

template <class Real>
void publish(const HistogramSummary<Real>& summary, ExponentHistogram& histogram) {
  for (unsigned lane = 0; lane < sizeof(Real) / sizeof(typename Ieee<Real>::Word); ++lane) {
    const auto of = [lane](const BitsOf<Real>& bits) {
      return int64_t(
          load<typename Ieee<Real>::Word>(reinterpret_cast<const char*>(&bits) + lane * Ieee<Real>::kWidth / 8));
    };
    for (int i = 0; i < HistogramLimits::kThresholds; ++i) atomic_add(histogram.reaching[i], of(summary.reaching[i]));
    atomic_max(histogram.largest, of(summary.largest));
    atomic_max(histogram.least_negated, of(summary.least_negated));
  }
}

// Computes bins a vector at a time. Neighbouring elements count in different tables, because they often share a bin,
// and increments of one word would wait for each other.
template <DType kSource>
void count_values(const ExponentHistogramOp& op, const char* from, int64_t count) {
  using Real = std::conditional_t<kSource == DType::kFp64, F64, F32>;
  using Word = typename Ieee<Real>::Word;
  constexpr int kWidth = sizeof(Real) / sizeof(Word), kBytes = kWidth * size_of(kSource), kTables = 4;
  const Scratch<uint32_t[kHistogramBins<Real> * kTables]> scratch;
  auto& tables = *scratch;
  memset(tables, 0, sizeof tables);
  HistogramSummary<Real> summary{};
  const HistogramLimits limits = op.limits;
  const auto count_vectors = [&](const char* vectors, int64_t length) MIXPREC_INLINE_LAMBDA {
    constexpr int kBinsAtOnce = 256;
    Word bins[kBinsAtOnce];
    for (int64_t done = 0; done < length; done += kBinsAtOnce) {
      const int size = min<int64_t>(kBinsAtOnce, length - done);
      for (int i = 0; i < size; i += kWidth, vectors += kBytes) {
        __builtin_prefetch(vectors + kBinsAtOnce * size_of(kSource));
        if constexpr (kSource == DType::kFp64)
          store(bins + i, kTables * summary.add(load<F64>(vectors), limits));
        else
          store(bins + i, kTables * summary.add(load_values<kSource>(vectors), limits));
      }
      for (int i = 0; i < size; i += kQuadElements) {

#pragma GCC unroll 64
        for (int j = 0; j < kQuadElements; ++j) ++tables[size_t(bins[i + j]) + j % kTables];
      }
    }
  };
  const int64_t whole = count / kQuadElements * kQuadElements;
  char last[kQuadElements * size_of(kSource)] = {};
  memcpy(last, from + whole * size_of(kSource), (count - whole) * size_of(kSource));
  count_vectors(from, whole);
  count_vectors(last, kQuadElements);

  publish(summary, *op.histogram);
  for (int bin = 0; bin < kHistogramBins<Real>; ++bin) {
    int64_t total = 0;
    for (int table = 0; table < kTables; ++table) total += tables[bin * kTables + table];
    if (total) atomic_add(op.histogram->bins()[bin], total);
  }
}

// A long array of 8- or 16-bit values has few distinct ones. This counts raw 16-bit words, and then bins each distinct
// value once. `count` elements must fill whole 64-bit words.
template <DType kSource>
void count_codes(const ExponentHistogramOp& op, const char* from, int64_t count) {
  constexpr int kWords = 1 << 15, kCodeBits = 8 * size_of(kSource), kCodes = 1 << (kCodeBits - 1);
  const Scratch<uint32_t[kWords]> scratch;
  auto& seen = *scratch;
  memset(seen, 0, sizeof seen);
#pragma GCC unroll 4
  for (const char* end = from + count * size_of(kSource); from < end; from += 8) {
    const uint64_t words = load<uint64_t>(from) & magnitude_mask(kSource) * 0x1'0000'0001ull;
    for (int i = 0; i < 4; ++i) ++seen[uint16_t(words >> 16 * i)];
  }
  if constexpr (kCodeBits == 8) {
    uint32_t single[kCodes] = {};
    for (int high = 0; high < kCodes; ++high)
      for (int low = 0; low < kCodes; ++low)
        single[high] += seen[high << 8 | low], single[low] += seen[high << 8 | low];
    memcpy(seen, single, sizeof single);
  }

  HistogramSummary<float> summary{};
  uint32_t bins[kHistogramBins<float>] = {};
  for (int code = 0; code < kCodes; ++code)
    if (seen[code]) bins[summary.add(decode<float>(code, format_of(kSource)), op.limits, seen[code])] += seen[code];
  publish(summary, *op.histogram);
  for (int bin = 0; bin < kHistogramBins<float>; ++bin)
    if (bins[bin]) atomic_add(op.histogram->bins()[bin], bins[bin]);
}

}  // namespace

void exponent_histogram(const ExponentHistogramOp& op) {
  const int64_t share = round_up(ceil_div(op.count, 4 * get_num_threads()), kMinTaskElements);
  StoredTypes::visit(op.source.type, [&]<DType kSource>() {
    parallel_for(op.count, max(kMinTaskElements, min(share, kMaxTaskElements)), [&](int64_t begin, int64_t end) {
      if constexpr (is_half(kSource) || is_fp8(kSource)) {
        const int64_t coded = (end - begin) / kMinTaskElements * kMinTaskElements;
        if (coded) count_codes<kSource>(op, op.source.data + begin * size_of(kSource), coded);
        begin += coded;
      }
      if (begin < end) count_values<kSource>(op, op.source.data + begin * size_of(kSource), end - begin);
    });
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
