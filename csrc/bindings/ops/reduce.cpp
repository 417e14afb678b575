#include "ops/reduce.hpp"

#include <variant>

#include "bindings/call.hpp"

namespace mixprec::bindings {
namespace {

using AccumulatorArgument = std::optional<std::variant<DType, Format>>;

std::optional<Format> accumulator_of(const AccumulatorArgument& argument) {
  if (!argument) return std::nullopt;
  if (const Format* format = std::get_if<Format>(&*argument)) return *format;
  const DType dtype = std::get<DType>(*argument);
  return dtype == DType::kFp64 ? ops::kFloat64Accumulator : format_of(dtype);
}

// From None, an integer, or a sequence of integers.
std::optional<ops::Dims> axes_of(py::handle axis) {
  if (axis.is_none()) return std::nullopt;
  return PyTuple_Check(axis.ptr()) || PyList_Check(axis.ptr()) ? dims_of(axis) : ops::Dims{saturated_integer(axis)};
}

}  // namespace

void bind_reduce(py::module_& module) {
  py::enum_<SumOp::Method>(module, "SumMethod")
      .value("pairwise", SumOp::kPairwise)
      .value("naive", SumOp::kNaive)
      .value("kahan", SumOp::kKahan);
  py::enum_<SumOp::Result>(module, "SumResult")
      .value("sum", SumOp::kSum)
      .value("mean", SumOp::kMean)
      .value("norm", SumOp::kNorm)
      .value("cumsum", SumOp::kRunning);
  module.def("sum", [](std::string_view function, SumOp::Result result, py::handle x, py::handle axis, bool keepdims,
                       const AccumulatorArgument& accumulator, SumOp::Method method, const RoundingArguments& rounding,
                       py::handle out) {
    Call call(function);
    const auto source = call.input("x", x);
    const ops::SumOptions options{result, axes_of(axis),          axis.ptr(), keepdims, accumulator_of(accumulator),
                                  method, call.rounding(rounding)};
    return call.result(ops::sum(call, source, options, call.out(out)), out);
  });
}

}  // namespace mixprec::bindings
