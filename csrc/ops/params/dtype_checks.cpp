#include "ops/params/dtype_checks.hpp"

#include <initializer_list>

#include "numerics/adamw.hpp"
#include "numerics/summation.hpp"
#include "ops/params/rowwise.hpp"

namespace mixprec {
namespace {

using Fp32Only = DTypeList<DType::kFp32>;

// An absent array may carry any dtype.
template <class List>
void require_if_present(const void* data, DType type) {
  if (data) List::require(type);
}

}  // namespace

void check_dtypes(const RowwiseOp& op) {
  for (const Elements& array : {op.x, op.dy, op.out, op.norm.weight, op.norm.bias})
    require_if_present<WideTypes>(array.data, array.type);
}

void check_dtypes(const ElementwiseOp& op) {
  if (op.function == ElementwiseFunction::kToFloat64) return Fp32Only::require(op.x.type);
  for (const Elements& array : {op.x, op.target, op.out}) require_if_present<WideTypes>(array.data, array.type);
}

void check_dtypes(const SumOp& op) {
  SumTypes::require(op.target.type);
  if (op.method != SumOp::kPairwise && op.length > 0) SumTypes::require(op.source.type);
}

void check_dtypes(const UnscaleCheckNormOp& op) {
  for (int i = 0; i < op.list.count; ++i) {
    const TensorEntry& tensor = op.list.tensors[i];
    WideTypes::require(tensor.gradient_type);
    require_if_present<Fp32Only>(tensor.target, tensor.target_type);
  }
}

void check_dtypes(const MultiTensorScaleOp& op) {
  for (int i = 0; i < op.list.count; ++i) {
    const TensorEntry& tensor = op.list.tensors[i];
    WideTypes::require(tensor.gradient_type);
    WideTypes::require(tensor.target_type);
  }
}

void check_dtypes(const AdamOp& op) {
  for (int i = 0; i < op.list.count; ++i) {
    const Parameter& parameter = op.list.tensors[i];
    WideTypes::require(parameter.gradient_type);
    WideTypes::require(parameter.target_type);
    DTypeList<DType::kFp32, DType::kBf16>::require(parameter.moment_type);
  }
}

}  // namespace mixprec
