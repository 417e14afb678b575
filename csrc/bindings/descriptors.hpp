// The tuples that Python passes, and the structures of ops/params/cast_quantize.hpp that they become.
#pragma once

#include <tuple>

#include "bindings/bindings.hpp"
#include "cuda/runtime/runtime.hpp"
#include "ops/params/cast_quantize.hpp"

namespace mixprec::bindings {

using Where = std::pair<int, uintptr_t>;  // Device, -1 for the CPU, and stream.
using ElementsTuple = std::pair<Address, int>;
using NoiseTuple = std::tuple<uint64_t, uint64_t, uint64_t, Address>;
using GridTuple = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t, Address, int64_t, int64_t, int64_t>;
using ValueRuleTuple = std::tuple<int, int, bool, double, int, bool>;
// Source, codes and grid; the scale rule; the rounding and its noise; the workspace and the history.
using QuantizeTuple = std::tuple<ElementsTuple, ElementsTuple, GridTuple, std::tuple<float, double, bool>, int,
                                 NoiseTuple, Address, Address>;
using MatricesTuple = std::tuple<Address, int, int64_t, int64_t, int64_t, int64_t, int64_t>;
// a, its scales, b, its scales, out, bias, addend and parts; then the numbers.
using ProductTuple = std::tuple<std::array<std::optional<MatricesTuple>, 8>, std::pair<int64_t, int64_t>,
                                std::tuple<int, int, int, int64_t, int64_t, int64_t>, std::tuple<int, int64_t, int64_t>,
                                std::tuple<Address, int, int>>;

inline cuda::Stream unpack(Where where) { return {where.first, reinterpret_cast<CUstream_st*>(where.second)}; }

inline Elements unpack(ElementsTuple elements) { return {pointer(elements.first), DType(elements.second)}; }

inline PhiloxState unpack(const NoiseTuple& noise) {
  const auto [seed, subsequence, call, call_on_device] = noise;
  return {seed, subsequence, call, pointer<uint64_t>(call_on_device)};
}

inline BlockGrid unpack(const GridTuple& grid) {
  const auto [batches, rows, columns, block_rows, block_columns, scales, batch_stride, row_stride, column_stride] =
      grid;
  return {batches,      rows,       columns,      block_rows, block_columns, pointer<float>(scales),
          batch_stride, row_stride, column_stride};
}

// A plain conversion would obey the caller's flush-to-zero setting.
inline float narrowed(double value) {
  return bit_cast<float>(int32_t(encode<true>(value, format_of(DType::kFp32), {})));
}

inline ValueRule unpack(const ValueRuleTuple& rule) {
  const auto [exponent_bits, mantissa_bits, has_infinity, largest, rounding, saturate] = rule;
  return {{exponent_bits, mantissa_bits, has_infinity}, largest, {Rounding(rounding), saturate}};
}

inline QuantizeOp unpack(const QuantizeTuple& op) {
  const auto& [source, codes, grid, rule, rounding, noise, workspace, history] = op;
  const auto [largest, amax_floor, power_of_two] = rule;
  return {unpack(source),     unpack(codes), unpack(grid),       {largest, narrowed(amax_floor), power_of_two},
          Rounding(rounding), unpack(noise), pointer(workspace), pointer<AmaxHistory>(history)};
}

inline Matrices unpack(const std::optional<MatricesTuple>& matrices) {
  if (!matrices) return {};
  const auto [data, type, first, second, third, row_stride, column_stride] = *matrices;
  return {pointer(data), DType(type), {first, second, third}, row_stride, column_stride};
}

inline MatmulOp unpack(const ProductTuple& product) {
  const auto& [arrays, rows_per_scale, shape, sums, groups] = product;
  const auto [first, second, third, m, n, k] = shape;
  const auto [accumulation, promote_every, k_per_split] = sums;
  const auto [ends, end_bytes, count] = groups;
  return {.a = {unpack(arrays[0]), unpack(arrays[1]), rows_per_scale.first},
          .b = {unpack(arrays[2]), unpack(arrays[3]), rows_per_scale.second},
          .out = unpack(arrays[4]),
          .bias = unpack(arrays[5]),
          .c = unpack(arrays[6]),
          .batch = {first, second, third},
          .m = m,
          .n = n,
          .k = k,
          .accumulation = Accumulation(accumulation),
          .promote_every = promote_every,
          .groups = {pointer(ends), end_bytes, count},
          .k_per_split = k_per_split,
          .partials = unpack(arrays[7])};
}

}  // namespace mixprec::bindings
