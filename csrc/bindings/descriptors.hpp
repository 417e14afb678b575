// The tuples that Python passes, and the structures of ops/params/cast_quantize.hpp that they become.
#pragma once

#include <tuple>

#include "bindings/casters.hpp"
#include "cuda/runtime/runtime.hpp"
#include "ops/params/cast_quantize.hpp"

namespace mixprec::bindings {

using Where = std::pair<int, uintptr_t>;  // Device, -1 for the CPU, and stream.
using ElementsTuple = std::pair<Address, int>;
using NoiseTuple = std::tuple<uint64_t, uint64_t, uint64_t, Address>;
using ValueRuleTuple = std::tuple<int, int, bool, double, int, bool>;

inline cuda::Stream unpack(Where where) { return {where.first, reinterpret_cast<CUstream_st*>(where.second)}; }

inline Elements unpack(ElementsTuple elements) { return {pointer(elements.first), DType(elements.second)}; }

inline PhiloxState unpack(const NoiseTuple& noise) {
  const auto [seed, subsequence, call, call_on_device] = noise;
  return {seed, subsequence, call, pointer<uint64_t>(call_on_device)};
}

// A plain conversion would obey the caller's flush-to-zero setting.
inline float narrowed(double value) {
  return bit_cast<float>(int32_t(encode<true>(value, format_of(DType::kFp32), {})));
}

inline ValueRule unpack(const ValueRuleTuple& rule) {
  const auto [exponent_bits, mantissa_bits, has_infinity, largest, rounding, saturate] = rule;
  return {{exponent_bits, mantissa_bits, has_infinity}, largest, {Rounding(rounding), saturate}};
}

}  // namespace mixprec::bindings
