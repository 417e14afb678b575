// The tuples that Python passes, and the structures of ops/params/cast_quantize.hpp that they become.
#pragma once

#include <tuple>

#include "bindings/casters.hpp"
#include "cuda/runtime/runtime.hpp"
#include "ops/params/cast_quantize.hpp"

namespace mixprec::bindings {

using Where = std::pair<int, uintptr_t>;  // Device, -1 for the CPU, and stream.
using ElementsTuple = std::pair<Address, int>;

inline cuda::Stream unpack(Where where) { return {where.first, reinterpret_cast<CUstream_st*>(where.second)}; }

inline Elements unpack(ElementsTuple elements) { return {pointer(elements.first), DType(elements.second)}; }

// A plain conversion would obey the caller's flush-to-zero setting.
inline float narrowed(double value) {
  return bit_cast<float>(int32_t(encode<true>(value, format_of(DType::kFp32), {})));
}

}  // namespace mixprec::bindings
