// Every island kernel is built three times: for arrays that are all bf16, for all fp16, and for any mix. The last looks
// at each array's type as it runs, which it can afford, since it moves more bytes for each element.
#pragma once

#include <initializer_list>

#include "ops/params/cast_quantize.hpp"

namespace mixprec::cuda {

constexpr DType kAnyType = DType::kFp32;

// Elements per chunk: 16 bytes of the widest type.
MIXPREC_INLINE constexpr int vec_length(DType storage) { return 16 / size_of(storage); }

// An absent array has the type of the first.
inline DType storage_of(std::initializer_list<Elements> arrays) {
  for (const Elements& array : arrays)
    if (array.type != arrays.begin()->type) return kAnyType;
  return arrays.begin()->type;
}

}  // namespace mixprec::cuda
