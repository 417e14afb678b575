// A product as raw addresses and strides, for tests and benchmarks that have no arrays.
#pragma once

#include <tuple>

#include "bindings/bindings.hpp"
#include "ops/params/matmul.hpp"

namespace mixprec::bindings {

// The address, the dtype, the three batch strides, and the strides of rows and columns.
using MatricesTuple = std::tuple<Address, DType, int64_t, int64_t, int64_t, int64_t, int64_t>;
// a, its scales, b, its scales, out, bias, C and the partials; each operand's rows per scale; the batch, M, N and K;
// the accumulation, promote_every and k_per_split; and the groups' ends, their size in bytes, and their count.
using ProductTuple = std::tuple<std::array<std::optional<MatricesTuple>, 8>, std::pair<int64_t, int64_t>,
                                std::tuple<int, int, int, int64_t, int64_t, int64_t>,
                                std::tuple<Accumulation, int64_t, int64_t>, std::tuple<Address, int, int>>;

MatmulOp unpack(const ProductTuple& product);

}  // namespace mixprec::bindings
