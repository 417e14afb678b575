// The groups of a grouped GEMM, and the padded layout of groups that cut the summed axis.
#pragma once

#include "numerics/epilogue.hpp"

namespace mixprec {

// Runs of one axis, each of which starts where the previous one ends.
struct Groups {
  const char* ends;  // The index at which each group ends. Null for a dense GEMM.
  int end_bytes;     // The size of an element of `ends`: 4 or 8.
  int count;

  // The end of a group, clamped to [0, length]. The caller must also clamp it to be no less than the previous group's
  // end.
  MIXPREC_INLINE int64_t end(int group, int64_t length) const {
    if (group >= count) return length;
    const int64_t given =
        end_bytes == 4 ? reinterpret_cast<const int32_t*>(ends)[group] : reinterpret_cast<const int64_t*>(ends)[group];
    return min(max<int64_t>(given, 0), length);
  }
};

// The elements of the summed axis that one block of the padded layout holds. Zeros fill the rest of the block.
struct PaddedBlock {
  int group;
  int first, size;
};

// Groups that cut the summed axis, K.
//
// TMA and cp.async start a K-major row only on 16 bytes, and block scales change every kScaleBlockK elements. So
// K-major operands are padded: each group starts a new block of kScaleBlockK. The start depends only on the group's
// number and on where it begins, so no kernel has to add up the lengths of the groups before it. Whatever follows the
// last group is laid out as one more group.
struct KGroups : Groups {
  int length;  // Of the axis without its padding.
  bool is_padded;

  MIXPREC_INLINE static int first_block(int group, int begin) { return unsigned(begin) / kScaleBlockK + group; }
  MIXPREC_INLINE static int64_t padded_length(int64_t count, int64_t length) {
    return (length / kScaleBlockK + count + 1) * kScaleBlockK;
  }

  // Block number `block` of the layout, which belongs to the group from `begin` to `end`.
  MIXPREC_INLINE static PaddedBlock block_of(int block, int group, int begin, int end) {
    const int first = min(begin + (block - first_block(group, begin)) * kScaleBlockK, end);
    return {group, first, min(end - first, kScaleBlockK)};
  }

  // This search is for the host. cuda/common/groups.cuh has one for a warp.
  MIXPREC_INLINE PaddedBlock find_block(int block) const {
    for (int group = 0, begin = 0;; ++group) {
      const int group_end = max<int>(end(group, length), begin);
      if (block < first_block(group + 1, group_end)) return block_of(block, group, begin, group_end);
      begin = group_end;
    }
  }
};

}  // namespace mixprec
