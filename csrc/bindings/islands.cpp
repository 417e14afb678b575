// The operations that work in float32 whatever is stored.
#include "cuda/rowwise/workspace.hpp"

#include "bindings/run.hpp"
#include "cuda/runtime/context.hpp"

namespace mixprec::bindings {
namespace {

using GradientTuple = std::tuple<Address, bool, double>;
using NormTuple = std::tuple<ElementsTuple, ElementsTuple, double, bool, int64_t, int64_t, Address, Address>;
using CrossEntropyTuple = std::tuple<Address, int, int64_t, int, GradientTuple, Address>;
using RowsTuple = std::tuple<int, std::array<ElementsTuple, 3>, int64_t, int64_t, std::optional<NormTuple>,
                             std::optional<CrossEntropyTuple>>;

LossGradient loss_gradient(const GradientTuple& gradient) {
  const auto [values, each, number] = gradient;
  return {pointer<float>(values), each, narrowed(number)};
}

RowwiseOp rows_op(const RowsTuple& fields, Address workspace) {
  const auto& [function, arrays, rows, columns, norm, cross_entropy] = fields;
  RowwiseOp op{RowFunction(function), unpack(arrays[0]), unpack(arrays[1]), unpack(arrays[2]), rows, columns};
  op.workspace = pointer(workspace);
  if (norm) {
    const auto& [weight, bias, eps, centered, groups, spatial, dweight, dbias] = *norm;
    op.norm = {unpack(weight), unpack(bias), narrowed(eps),           centered,
               groups,         spatial,      pointer<float>(dweight), pointer<float>(dbias)};
  }
  if (cross_entropy) {
    const auto& [targets, target_bytes, ignore_index, reduction, dloss, loss] = *cross_entropy;
    op.cross_entropy = {pointer(targets),     target_bytes,         ignore_index,
                        Reduction(reduction), loss_gradient(dloss), pointer<float>(loss)};
  }
  return op;
}

int64_t rowwise_workspace_bytes([[maybe_unused]] Where where, [[maybe_unused]] const RowsTuple& fields) {
#ifdef MIXPREC_WITH_CUDA
  if (where.first >= 0) {
    const cuda::DeviceGuard guard(where.first);
    return cuda::rowwise_workspace_bytes(rows_op(fields, {}), unpack(where));
  }
#endif
  return 0;
}

void rowwise(Where where, const RowsTuple& fields, Address workspace) {
  MIXPREC_RUN(rowwise, where, rows_op(fields, workspace));
}

void elementwise(Where where, int function, std::array<ElementsTuple, 3> arrays, int64_t count, double exponent,
                 int reduction, GradientTuple dloss, Address workspace) {
  const ElementwiseOp op{
      ElementwiseFunction(function), unpack(arrays[0]),    unpack(arrays[1]), unpack(arrays[2]), count, exponent,
      Reduction(reduction),          loss_gradient(dloss), pointer(workspace)};
  MIXPREC_RUN(elementwise, where, op);
}

}  // namespace

void bind_islands(py::module_& module) {
  module.def(
      "launch_cast",
      [](Where where, ElementsTuple source, ElementsTuple target, int64_t count) {
        const CastOp op{unpack(source), unpack(target), count, {}, {}};
        MIXPREC_RUN(cast, where, op);
      },
      WithoutGil());
  module.attr("TOTAL_WORKSPACE_BYTES") = cuda::kTotalWorkspaceBytes;
  module.def("rowwise_workspace_bytes", rowwise_workspace_bytes, WithoutGil());
  def_launch(module, "rowwise", rowwise);
  def_launch(module, "elementwise", elementwise);
}

}  // namespace mixprec::bindings
