// The tuples that Python passes, and the structures of numerics/operations.hpp that they become.
#pragma once

#include <tuple>

#include "bindings/bindings.hpp"
#include "cuda/runtime.hpp"
#include "numerics/operations.hpp"

namespace mixprec::bindings {

using Where = std::pair<int, uintptr_t>;  // Device, -1 for the CPU, and stream.
using ElementsTuple = std::pair<uintptr_t, int>;
using NoiseTuple = std::tuple<uint64_t, uint64_t, uint64_t, uintptr_t>;
using GridTuple = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t, uintptr_t, int64_t, int64_t, int64_t>;
using OperandTuple = std::tuple<uintptr_t, int, int64_t, uintptr_t, int64_t, int64_t, int64_t>;
using OutputTuple = std::tuple<uintptr_t, int, int64_t, int64_t>;
using ProductTuple = std::tuple<OperandTuple, OperandTuple, OutputTuple, int64_t, int64_t, int64_t, int, int64_t>;

inline cuda::Stream unpack(Where where) { return {where.first, pointer<CUstream_st>(where.second)}; }

inline Elements unpack(ElementsTuple elements) { return {pointer(elements.first), Type(elements.second)}; }

inline Noise unpack(const NoiseTuple& noise) {
  const auto [seed, subsequence, call, call_on_device] = noise;
  return {seed, subsequence, call, pointer<uint64_t>(call_on_device)};
}

inline BlockGrid unpack(const GridTuple& grid) {
  const auto [batches, rows, columns, block_rows, block_columns, scales, batch_stride, row_stride, column_stride] =
      grid;
  return {batches,      rows,       columns,      block_rows, block_columns, pointer<float>(scales),
          batch_stride, row_stride, column_stride};
}

inline Operand unpack(const OperandTuple& operand) {
  const auto [data, type, row_stride_bytes, scales, rows_per_scale, scale_row_stride, scale_k_stride] = operand;
  return {pointer(data),  Type(type),       row_stride_bytes, pointer<float>(scales),
          rows_per_scale, scale_row_stride, scale_k_stride};
}

inline MatmulOp unpack(const ProductTuple& product) {
  const auto& [a, b, output, m, n, k, accumulation, promote_every] = product;
  const auto [out, type, row_stride, column_stride] = output;
  return {
      unpack(a),    unpack(b), pointer(out), Type(type), row_stride, column_stride, m, n, k, Accumulation(accumulation),
      promote_every};
}

}  // namespace mixprec::bindings
