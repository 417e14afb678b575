// Gives each vector of a run the factors of its blocks: scales, or multipliers.
#pragma once

#include "cpu/simd/vec_io.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

class BlockFactors {
 public:
  // A copy of it can stay in registers, since stores through char* cannot change it.
  struct Reader {
    const int32_t* words;
    int shift;  // log2 of the elements that share a word.

    MIXPREC_INLINE F32 at(int64_t i) const { return shift ? F32(splat<I32>(words[i >> shift])) : load<F32>(words + i); }
  };

  // One word for each block of a run, which the caller fills with the bits of its factor.
  int32_t* per_block() { return per_block_; }

  // For `count` elements from `column` on, in blocks of `width`. The first word belongs to the block of `column`.
  Reader reader(int64_t column, int64_t count, int64_t width) {
    const int64_t skipped = column % width;
    if (skipped + count <= width) return {per_block_, 62};
    if (width == 1) return {per_block_, 0};
    if (skipped == 0 && width >= kLanes && (width & (width - 1)) == 0) return {per_block_, __builtin_ctzll(width)};
    for (int64_t block = 0, i = 0; i < count; ++block)
      for (const int64_t end = min(count, (block + 1) * width - skipped); i < end; ++i)
        per_element_[i] = per_block_[block];
    return {per_element_, 0};
  }

 private:
  // The last quad of a run reads past the run's factors.
  alignas(64) int32_t per_block_[kRun + kQuadElements] = {};
  alignas(64) int32_t per_element_[kRun + kQuadElements] = {};
};

}  // namespace mixprec::cpu::MIXPREC_ISA
