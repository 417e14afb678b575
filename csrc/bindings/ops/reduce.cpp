#include "ops/reduce.hpp"

#include "bindings/call.hpp"

namespace mixprec::bindings {
namespace {

constexpr Named<SumOp::Result> kSumFunctions[] = {
    {"sum", SumOp::kSum}, {"mean", SumOp::kMean}, {"norm", SumOp::kNorm}, {"cumsum", SumOp::kRunning}};
constexpr Named<SumOp::Method> kSumMethods[] = {
    {"pairwise", SumOp::kPairwise}, {"naive", SumOp::kNaive}, {"kahan", SumOp::kKahan}};

std::optional<ops::ValueFormat> accumulator_of(const Argument& accumulator) {
  using enum DType;
  if (accumulator.value.is_none()) return std::nullopt;
  if (const auto format = accumulator.find_unstored_format()) return format;
  const DType dtype = accumulator.dtype({{kFp64, kFp32, kTf32, kBf16, kFp16, kE4m3, kE5m2}});
  return dtype == kFp64 ? ops::kFloat64Accumulator : format_of(dtype);
}

std::optional<ops::Dims> axes_of(const Argument& axis, SumOp::Result result) {
  const py::handle value = axis.value;
  if (value.is_none()) return std::nullopt;
  if (is_integer(value)) return ops::Dims{saturated_integer(value)};
  if (result == SumOp::kRunning) axis.refuse(false, "one integer, or None for the flattened array");
  if (!(PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) ||
      !std::all_of(value.begin(), value.end(), is_integer))
    axis.refuse(false, "an integer, a tuple of them, or None");
  return dims_of(value);
}

}  // namespace

void bind_reduce(py::module_& module) {
  module.def("sum", [](handle function, handle x, handle axis, handle keepdims, handle accumulator, handle method,
                       handle rounding, handle rng, handle out) {
    Call call(function.cast<std::string_view>());
    const SumOp::Result result = call.argument("function", function).choice(kSumFunctions);
    const ops::SumOptions options{.result = result,
                                  .axes = axes_of(call.argument("axis", axis), result),
                                  .axis_argument = axis.ptr(),
                                  .keepdims = call.argument("keepdims", keepdims).flag(),
                                  .accumulator = accumulator_of(call.argument("accumulator", accumulator)),
                                  .method = call.argument("method", method).choice(kSumMethods),
                                  .rounding = call.rounding(rounding, rng)};
    const auto source = call.input("x", x);
    return call.result(ops::sum(call, source, options, call.out(out)), out);
  });
}

}  // namespace mixprec::bindings
