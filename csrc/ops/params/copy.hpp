// A copy between two strided views, reduced to the fewest axes and the widest units.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <vector>

namespace mixprec {

struct CopyAxis {
  int64_t extent, source_stride, target_stride;  // Strides are in bytes.
};

struct CopyOp {
  const char* source;
  char* target;
  int unit_bytes;              // A power of two up to 16 that divides both pointers and all strides.
  std::vector<CopyAxis> axes;  // At least one; the target's fastest axis is last.

  // If the source and the target are contiguous along different axes, returns the source's axis, and otherwise -1.
  int transposed_axis() const {
    if (axes.back().target_stride != unit_bytes || axes.back().source_stride == unit_bytes) return -1;
    for (size_t i = 0; i + 1 < axes.size(); ++i)
      if (axes[i].source_stride == unit_bytes) return int(i);
    return -1;
  }

  // Calls body.template operator()<unit_bytes>().
  template <class Body>
  void visit_unit(Body body) const {
    switch (unit_bytes) {
      case 1: return body.template operator()<1>();
      case 2: return body.template operator()<2>();
      case 4: return body.template operator()<4>();
      case 8: return body.template operator()<8>();
      default: return body.template operator()<16>();
    }
  }
};

// `axes` describes a non-empty array of items, each `item_bytes` long.
inline CopyOp plan_copy(const char* source, char* target, int64_t item_bytes, std::vector<CopyAxis> axes) {
  std::erase_if(axes, [](const CopyAxis& axis) { return axis.extent == 1; });
  std::stable_sort(axes.begin(), axes.end(), [](const CopyAxis& a, const CopyAxis& b) {
    return std::abs(a.target_stride) > std::abs(b.target_stride);
  });
  axes.push_back({item_bytes, 1, 1});

  std::vector<CopyAxis> merged;
  for (const CopyAxis& axis : axes) {
    if (!merged.empty() && merged.back().source_stride == axis.extent * axis.source_stride &&
        merged.back().target_stride == axis.extent * axis.target_stride)
      merged.back() = {merged.back().extent * axis.extent, axis.source_stride, axis.target_stride};
    else
      merged.push_back(axis);
  }

  const int64_t run_bytes = merged.back().extent;
  merged.pop_back();
  uint64_t low_bits = 16 | run_bytes | reinterpret_cast<uintptr_t>(source) | reinterpret_cast<uintptr_t>(target);
  for (const CopyAxis& axis : merged) low_bits |= axis.source_stride | axis.target_stride;
  const int unit = int(low_bits & -low_bits);
  if (run_bytes > unit || merged.empty()) merged.push_back({run_bytes / unit, unit, unit});
  return {source, target, unit, merged};
}

}  // namespace mixprec
