// Every row-wise and elementwise kernel is built three times: for arrays that are all bf16, for all fp16, and for any
// mix of dtypes. The last variant branches on each array's dtype at run time. It can afford that, since it moves more
// bytes for each element.
#pragma once

#include <initializer_list>

#include "ops/params/cast_quantize.hpp"

namespace mixprec::cuda {

constexpr DType kAnyType = DType::kFp32;

// Elements per vector: 16 bytes of the widest type.
MIXPREC_INLINE constexpr int vec_length(DType storage) { return 16 / size_of(storage); }

// Returns the variant for these arrays. An absent array carries the dtype of the first.
inline DType storage_of(std::initializer_list<Elements> arrays) {
  for (const Elements& array : arrays)
    if (array.type != arrays.begin()->type) return kAnyType;
  return arrays.begin()->type;
}

}  // namespace mixprec::cuda
