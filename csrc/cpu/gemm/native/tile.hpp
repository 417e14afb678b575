// One task's part of a product, and what the kernels do with it: walk the weights, load A, and finish the sums.
#pragma once

#include "cpu/gemm/native/weights.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

constexpr int kMostTileColumns = 768;
constexpr int kCacheLineBytes = 64;

// All of a band's rows, by some columns of the output. A column of the output is a row of B.
struct Tile {
  const PackedMatmulOp& op;
  const Band& band;
  int64_t first_column;
  int columns;

  // A column past the tile's end repeats the last one, so that kernels need no ragged edge.
  MIXPREC_INLINE int64_t row_of_b(int column) const { return first_column + min(column, columns - 1); }
  MIXPREC_INLINE const char* codes(int column) const { return band.codes + row_of_b(column) * op.code_stride; }
  MIXPREC_INLINE const char* scales(int column) const {
    const int64_t row = row_of_b(column);
    return band.scales + (op.block_rows == 1 ? row : row / op.block_rows) * op.scale_row_stride;
  }
};

MIXPREC_INLINE F32 multiply_add(F32 a, F32 b, F32 sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__x86_64__)
  return a * b + sum;
#else
  return F32(vfmaq_f32(float32x4_t(sum), float32x4_t(a), float32x4_t(b)));
#endif
}

// Loads the first kLanes of `count` elements, with zeros where there are fewer.
template <DType kType>
MIXPREC_INLINE F32 load_up_to(const char* from, int64_t count) {
  if (count >= kLanes) return load_values<kType>(from);
  return count > 0 ? load_partial_values<kType>(from, count) : F32{};
}

// Asks for the codes that a kernel will need next, a little at a time. The hardware's prefetchers would have to start
// afresh in each row.
class Prefetcher {
 public:
  Prefetcher(const char* first_row, int64_t row_bytes, int64_t stride)
      : row_(reinterpret_cast<uintptr_t>(first_row)), row_bytes_(row_bytes), stride_(stride) {}

  template <int kBytes>
  MIXPREC_INLINE void advance() {
    MIXPREC_UNROLL
    for (int line = 0; line < kBytes; line += kCacheLineBytes)
      __builtin_prefetch(reinterpret_cast<const char*>(row_ + offset_ + line), 0, 2);
    offset_ += kBytes;
    if (__builtin_expect(offset_ >= row_bytes_, false)) row_ += stride_, offset_ = 0;
  }

 private:
  uintptr_t row_;  // It runs past the end of the array, which a prefetch may do and a pointer may not.
  int64_t offset_ = 0, row_bytes_, stride_;
};

// Whole steps along K, in kColumns rows of B.
template <class Weights, int kColumns>
struct Strip {
  static constexpr int kStepBytes = Weights::kStep * Weights::kBits / 8;
  static constexpr int kStepVectors = Weights::kStep / kLanes, kCodeVectorBytes = kStepBytes / kStepVectors;

  const char *codes[kColumns], *scales[kColumns];
  int64_t steps, steps_in_first_block, steps_per_block, scale_stride;

  // Calls take(values) for each vector along K, where values(column) decodes it, and end_step() after each step.
  template <class Take, class EndStep>
  MIXPREC_INLINE void walk(const Weights& weights, Take take, EndStep end_step) const {
    const Strip strip = *this;  // A copy stays in registers, whatever `take` stores.
    const int64_t end = strip.steps * kStepBytes;
    int64_t block_end = strip.steps_in_first_block * kStepBytes;
    for (int64_t offset = 0, scale_offset = 0; offset < end; scale_offset += strip.scale_stride) {
      typename Weights::Scale scale[kColumns];
      MIXPREC_UNROLL_TILE
      for (int column = 0; column < kColumns; ++column)
        scale[column] = weights.scale(strip.scales[column] + scale_offset);
      const int64_t stop = min(block_end, end);
      do {
        MIXPREC_UNROLL
        for (int v = 0; v < kStepVectors; ++v)
          take([&](int column) MIXPREC_INLINE_LAMBDA {
            return weights.values(strip.codes[column] + offset + v * kCodeVectorBytes, scale[column]);
          });
        end_step();
        offset += kStepBytes;
      } while (!Weights::kBlockIsStep && offset < stop);
      block_end += strip.steps_per_block * kStepBytes;
    }
  }
};

// Some of K, which starts on a step.
template <class Weights>
class KRange {
 public:
  KRange(const PackedMatmulOp& op, int64_t begin, int64_t most)
      : begin(begin),
        count(min(most, op.k - begin)),
        whole_steps_(count / Weights::kStep),
        steps_per_block_(ceil_div(op.block_k, Weights::kStep)),
        steps_in_first_block_(steps_per_block_ - begin / Weights::kStep % steps_per_block_),
        first_scale_(begin / op.block_k * op.scale_k_stride),
        last_scale_((begin + count - 1) / op.block_k * op.scale_k_stride) {}

  MIXPREC_INLINE int64_t padded_count() const { return round_up(count, Weights::kStep); }

  // Calls body(strip, offset) for the whole steps, and then for a short last step, which is padded with code 0.
  // `offset` counts elements from `begin`.
  template <int kColumns, class Body>
  MIXPREC_INLINE void for_each_strip(const Tile& tile, int column, Body body) const {
    using Part = Strip<Weights, kColumns>;
    Part strip{{}, {}, whole_steps_, steps_in_first_block_, steps_per_block_, tile.op.scale_k_stride};
    for (int i = 0; i < kColumns; ++i) {
      strip.codes[i] = tile.codes(column + i) + bytes_of(begin);
      strip.scales[i] = tile.scales(column + i) + first_scale_;
    }
    if (whole_steps_) body(strip, 0);
    const int64_t whole = whole_steps_ * Weights::kStep;
    if (whole == count) return;
    char padded[kColumns][Part::kStepBytes] = {};
    for (int i = 0; i < kColumns; ++i) {
      memcpy(padded[i], strip.codes[i] + bytes_of(whole), bytes_of(count - whole));
      strip.codes[i] = padded[i];
      strip.scales[i] += last_scale_ - first_scale_;
    }
    strip.steps = 1;
    body(strip, whole);
  }

  // For the strips from `column` on. After the tile's last column comes its first, in the next range.
  MIXPREC_INLINE Prefetcher prefetcher(const Tile& tile, int column) const {
    const char* const first = column < tile.columns       ? tile.codes(column) + bytes_of(begin)
                              : begin + count < tile.op.k ? tile.codes(0) + bytes_of(begin + count)
                                                          : tile.codes(0);
    return {first, bytes_of(count), tile.op.code_stride};
  }

  const int64_t begin, count;

 private:
  MIXPREC_INLINE static int64_t bytes_of(int64_t elements) { return ceil_div(elements * Weights::kBits, 8); }

  const int64_t whole_steps_, steps_per_block_, steps_in_first_block_, first_scale_, last_scale_;
};

// Adds the bias and C to one row of a tile's sums, rounds them and writes them. `sums` is padded to whole vectors.
// Returns whether the sums came in finite.
bool finish_row(const Tile& tile, int64_t row, float* sums);

}  // namespace mixprec::cpu::MIXPREC_ISA
