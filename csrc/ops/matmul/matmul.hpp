// Matrix products, dense and grouped.
#pragma once

#include "cpu/gemm/emulate/tensor_core.hpp"
#include "ops/groups.hpp"

namespace mixprec::ops {

// An operand as the caller passed it: a plain array, a Quantized, or a GroupedQuantized.
struct MatmulInput {
  TensorView data;
  std::optional<TensorView> scales;
  Block block;
  Encoding encoding;
  std::optional<Grouping> grouping;

  Dims shape() const { return grouping ? grouping->shape : encoding.packing.values_in(data.shape); }
};

// The `promote_every` argument. What is wrong with it depends on the operands, so it arrives unchecked.
struct PromoteEvery {
  enum Kind { kAuto, kNever, kInteger, kOtherText, kOtherType };
  Kind kind = kAuto;
  int64_t products = 0;
  std::string repr = "'auto'";
};

struct Emulation {
  cpu::Gpu gpu;
  std::string repr;  // Of the `emulate` argument.
};

// NumPy's BLAS. It gets host views of float32 or float64, and widens them to the result's type.
class Blas {
 public:
  virtual void multiply(const TensorView& a, const TensorView& b, const TensorView& result) = 0;
  virtual void add(const TensorView& result, const TensorView& term) = 0;
};

struct MatmulOptions {
  std::optional<DType> out_dtype, compute, autocast;
  bool accumulate;
  PromoteEvery promote_every;
  int64_t split_k;
  std::optional<Emulation> emulate;
  Blas* blas;
};

TensorView matmul(OpContext& ctx, const MatmulInput& a, const MatmulInput& b, const std::optional<TensorView>& bias,
                  const MatmulOptions& options, const Out& out);

// `offsets` holds each group's end: a row of `a` if `b` is a stack, and a row of `b` if that is one matrix. It may be
// on the host whatever the device.
TensorView grouped_matmul(OpContext& ctx, const MatmulInput& a, const MatmulInput& b, const TensorView& offsets,
                          const std::optional<TensorView>& bias, const MatmulOptions& options, const Out& out);

// The length of each split of K, or 0 if K is not split.
int64_t k_per_split(int64_t k, int64_t split_k);

// For tests: this thread's products run the kernels of another compute capability, or with 0 those of their GPU.
void force_capability(int capability);

// For tests: the most multiply-adds, times their bytes, that one call of BLAS gets. 0 restores the usual limit.
void force_blas_work(int64_t most);

}  // namespace mixprec::ops
