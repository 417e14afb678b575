// The arguments of a copy into or out of the padded layout of KGroups.
#pragma once

#include "ops/params/groups.hpp"

namespace mixprec {

// The groups cut the rows of both matrices.
struct PadGroupsOp {
  KGroups groups;
  char* plain;         // Its rows are contiguous, and aligned to their items.
  int64_t row_stride;  // That of `plain`, in bytes.
  char* padded;        // It is contiguous, and starts on 16 bytes.
  int64_t rows;
  int item_bytes;
  bool unpads;  // Whether it copies from `padded` to `plain`.

  MIXPREC_INLINE int64_t blocks() const { return KGroups::padded_length(groups.count, groups.length) / kScaleBlockK; }
  MIXPREC_INLINE int block_bytes() const { return kScaleBlockK * item_bytes; }
  MIXPREC_INLINE char* plain_at(int64_t row, PaddedBlock block) const {
    return plain + row * row_stride + int64_t(block.first) * item_bytes;
  }
  MIXPREC_INLINE char* padded_at(int64_t row, int block) const {
    return padded + (row * blocks() + block) * block_bytes();
  }
};

}  // namespace mixprec
