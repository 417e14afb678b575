// The parts of the kernel for many rows that do not depend on the weights' format.
#include "cpu/gemm/native/many_rows.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

template <int kDistance, int kHalf>
constexpr int exchanged_lane(int i) {
  return (i & kDistance ? kLanes : 0) + (i & ~kDistance) + kHalf * kDistance;
}

// Each round exchanges one bit of the row number with that bit of the lane number.
template <int kDistance = kLanes / 2>
MIXPREC_INLINE void transpose(F32 (&square)[kLanes]) {
  MIXPREC_UNROLL_TILE
  for (int row = 0; row < kLanes; ++row) {
    if (row & kDistance) continue;
    const F32 upper = square[row], lower = square[row + kDistance];
    square[row] = shuffle<exchanged_lane<kDistance, 0>>(upper, lower);
    square[row + kDistance] = shuffle<exchanged_lane<kDistance, 1>>(upper, lower);
  }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(square);
}

// Watches for numbers other than zero below 2^-56. Without them, every product of two bf16 is a multiple of 2^-126, and
// so no sum is subnormal.
class TinyWatch {
 public:
  MIXPREC_INLINE void see(U32 bits) { least_ = min(least_, bits + bits - 1); }  // Zero wraps round to the top.
  MIXPREC_INLINE bool saw_none() const { return !max_lane((least_ < ((127u - 56) << 24) - 1) & 1); }

 private:
  U32 least_ = ~U32{};
};

// Each `kWordBytes` of A become a word, by load_words(address).
template <int kWordBytes, class LoadWords>
MIXPREC_INLINE void transpose_a(const Tile& tile, const char* first, int64_t bytes, int64_t depth_words,
                                ManyRowsScratch& scratch, LoadWords load_words) {
  constexpr int kSideBytes = kLanes * kWordBytes;
  for (int64_t top = 0; top < tile.band.rows; top += kLanes) {
    F32* const sliver = scratch.a[top / kSliverRows] + top / kLanes % kSliverVectors;
    const int rows = min<int64_t>(kLanes, tile.band.rows - top);
    for (int64_t word = 0; word < depth_words; word += kLanes) {
      const int64_t offset = word * kWordBytes;
      const char* from = first + top * tile.op.a_stride + offset;
      int64_t stride = tile.op.a_stride;
      char padded[kLanes][kSideBytes];
      if (rows < kLanes || offset + kSideBytes > bytes) {
        memset(padded, 0, sizeof padded);
        for (int row = 0; row < rows && offset < bytes; ++row)
          if (offset + kSideBytes <= bytes)
            memcpy(padded[row], from + row * stride, kSideBytes);
          else
            memcpy(padded[row], from + row * stride, bytes - offset);
        from = padded[0], stride = kSideBytes;
      }
      F32 square[kLanes];
      MIXPREC_UNROLL_TILE
      for (int row = 0; row < kLanes; ++row) square[row] = load_words(from + row * stride);
      transpose(square);
      MIXPREC_UNROLL_TILE
      for (int i = 0; i < kLanes; ++i) sliver[(word + i) * kSliverVectors] = square[i];
    }
  }
}

// The words of K between two prefetches. It divides every padded depth.
constexpr int kWordsPerPrefetch = 4;

template <int kVectors, class Step>
MIXPREC_INLINE void multiply_sliver(int64_t top, int64_t depth_words, int column, Prefetcher& next_codes,
                                    ManyRowsScratch& scratch, Step step) {
  const F32* a = scratch.a[top / kSliverRows];
  Prefetcher ahead = next_codes;
  F32 acc[kPanelRows][kVectors] = {};
  MIXPREC_UNROLL_TILE
  for (int row = 0; row < kPanelRows; ++row)
    for (int v = 0; v < kVectors; ++v) __builtin_prefetch(&scratch.sums[column + row][top + v * kLanes], 1, 2);
  for (int64_t word = 0; word < depth_words; ++word, a += kSliverVectors) {
    if (word % kWordsPerPrefetch == 0) ahead.advance<kCacheLineBytes>();
    MIXPREC_UNROLL_TILE
    for (int row = 0; row < kPanelRows; ++row) {
      const F32 b = F32(splat<I32>(load<int32_t>(&scratch.panel[row][word])));
      MIXPREC_UNROLL
      for (int v = 0; v < kVectors; ++v) acc[row][v] = step(a[v], b, acc[row][v]);
    }
  }
  next_codes = ahead;
  MIXPREC_UNROLL_TILE
  for (int row = 0; row < kPanelRows; ++row) {
    MIXPREC_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* const sums = &scratch.sums[column + row][top + v * kLanes];
      store(sums, load<F32>(sums) + acc[row][v]);
    }
  }
}

template <class Step>
MIXPREC_INLINE void multiply_slivers(int64_t rows, int64_t depth_words, int column, Prefetcher ahead,
                                     ManyRowsScratch& scratch, Step step) {
  int64_t top = 0;
  for (; rows - top > kLanes; top += kSliverRows)
    multiply_sliver<kSliverVectors>(top, depth_words, column, ahead, scratch, step);
  if (top < rows) multiply_sliver<1>(top, depth_words, column, ahead, scratch, step);
}

#ifdef __AVX512F__
#define MIXPREC_WITH_BF16 gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c,avx512bf16")

struct PairProduct {
  [[MIXPREC_WITH_BF16]] F32 operator()(F32 a, F32 b, F32 sum) const {
#ifdef __clang__
    asm("" : "+v"(b));  // Clang 16's optimiser crashes if it sees a broadcast that is cast to bf16.
#endif
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
};

[[MIXPREC_WITH_BF16, gnu::flatten]] void multiply_pairs(int64_t rows, int64_t depth_words, int column, Prefetcher ahead,
                                                        ManyRowsScratch& scratch) {
  multiply_slivers(rows, depth_words, column, ahead, scratch, PairProduct{});
}

// `count` is a multiple of kLanes.
[[MIXPREC_WITH_BF16]] bool convert_to_pairs(const float* values, int64_t count, float* pairs) {
  TinyWatch watch;
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const F32 first = load<F32>(values + i), second = i + kLanes < count ? load<F32>(values + i + kLanes) : F32{};
    watch.see(U32(first));
    watch.see(U32(second));
    store(pairs + i / 2, F32(_mm512_cvtne2ps_pbh(second, first)));
  }
  return watch.saw_none();
}
#endif

}  // namespace

#ifdef __AVX512F__
bool has_pair_products() { return __builtin_cpu_supports("avx512bf16"); }
bool round_to_pairs(const float* values, int64_t count, float* pairs) { return convert_to_pairs(values, count, pairs); }
#else
bool has_pair_products() { return false; }
bool round_to_pairs(const float*, int64_t, float*) { return false; }
#endif

bool load_slivers(const Tile& tile, Words words, int64_t begin, int64_t count, int64_t padded_count,
                  ManyRowsScratch& scratch) {
  const int size = size_of(tile.op.a_type);
  const char* const first = tile.band.a + begin * size;
  if (words == Words::kFloats) {
    WideTypes::visit(tile.op.a_type, [&]<DType kType>() {
      transpose_a<size_of(kType)>(tile, first, count * size, padded_count, scratch,
                                  [](const char* from) MIXPREC_INLINE_LAMBDA { return load_values<kType>(from); });
    });
    return true;
  }
  TinyWatch watch;
  transpose_a<4>(tile, first, count * size, padded_count / 2, scratch, [&](const char* from) MIXPREC_INLINE_LAMBDA {
    const U32 pairs = load<U32>(from);
    watch.see(pairs << 16);
    watch.see(pairs & 0xFFFF'0000);
    return F32(pairs);
  });
  return watch.saw_none();
}

void multiply_panel([[maybe_unused]] Words words, int64_t rows, int64_t depth_words, int column, Prefetcher ahead,
                    ManyRowsScratch& scratch) {
#ifdef __AVX512F__
  if (words == Words::kPairs) return multiply_pairs(rows, depth_words, column, ahead, scratch);
#endif
  multiply_slivers(rows, depth_words, column, ahead, scratch,
                   [](F32 a, F32 b, F32 sum) MIXPREC_INLINE_LAMBDA { return multiply_add(a, b, sum); });
}

bool finish_tile(const Tile& tile, ManyRowsScratch& scratch) {
  bool is_finite = true;
  for (int64_t top = 0; top < tile.band.rows; top += kLanes) {
    for (int column = 0; column < tile.columns; column += kLanes) {
      F32 square[kLanes];
      MIXPREC_UNROLL_TILE
      for (int i = 0; i < kLanes; ++i) square[i] = load<F32>(&scratch.sums[column + i][top]);
      transpose(square);
      MIXPREC_UNROLL_TILE
      for (int i = 0; i < kLanes; ++i) store(&scratch.rows[i][column], square[i]);
    }
    for (int row = 0; row < min<int64_t>(kLanes, tile.band.rows - top); ++row)
      is_finite &= finish_row(tile, top + row, scratch.rows[row]);
  }
  return is_finite;
}

}  // namespace mixprec::cpu::MIXPREC_ISA
