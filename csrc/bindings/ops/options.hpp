// The options of casts and GEMMs, from the tuples that Python passes.
#pragma once

#include "bindings/call.hpp"
#include "ops/cast.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/quantize.hpp"

namespace mixprec::bindings {

// The dtype, the margin, amax_floor and power_of_two.
using ScalingArguments = std::tuple<DType, int, double, bool>;
// The DeviceState, the length of its history, and how many steps ago.
using HistoryArguments = std::optional<std::tuple<py::object, int, int>>;

inline ops::QuantizeOptions quantize_options(const ScalingArguments& scaling, ops::Block block, Rounding rounding,
                                             const HistoryArguments& history) {
  const auto [dtype, margin, amax_floor, power_of_two] = scaling;
  const ScaleRule rule{std::ldexp(format_of(dtype).max(), -margin), ops::to_float32(amax_floor), power_of_two};
  if (!history) return {dtype, block, rule, rounding};
  const auto& [state, length, steps_ago] = *history;
  return {dtype, block, rule, rounding, state.ptr(), steps_ago, length};
}

// out_dtype, compute and autocast's type; accumulate; promote_every; split_k; the model with `emulate` itself; the
// module that calls BLAS.
using MatmulArguments = std::tuple<std::optional<DType>, std::optional<DType>, std::optional<DType>, bool, py::object,
                                   int64_t, std::optional<std::pair<cpu::Gpu, py::object>>, py::object>;

class NumPyBlas final : public ops::Blas {
 public:
  explicit NumPyBlas(const py::object& module) : module_(module) {}

  void multiply(const ops::TensorView& a, const ops::TensorView& b, const ops::TensorView* bias,
                const ops::TensorView& result, int64_t k_per_split) override {
    static const py::handle small = PyUnicode_InternFromString("multiply_small"),
                            any = PyUnicode_InternFromString("multiply");
    constexpr int64_t kFewProducts = 1 << 17;  // So few need no pieces, and Python's part of the time would show.
    if (!bias && !k_per_split && result.ndim() == 2 && result.dtype() == DType::kFp32 &&
        result.size() * a.shape[-1] <= kFewProducts)
      return quietly(module_.attr(small), as_numpy(a), as_numpy(b), as_numpy(result));
    quietly(module_.attr(any), as_numpy(a), as_numpy(b), bias ? as_numpy(*bias) : py::none(), as_numpy(result),
            py::int_(k_per_split));
  }

  void add(const ops::TensorView& result, const ops::TensorView& term) override {
    quietly(module_.attr("add"), as_numpy(result), as_numpy(term));
  }

 private:
  // Only one thread at a time may be inside a context, so each call enters a copy.
  void quietly(const auto&... function_and_arguments) const {
    static const py::handle run = PyUnicode_InternFromString("run"), quiet = PyUnicode_InternFromString("QUIET");
    called(owned(PyContext_Copy(module_.attr(quiet).ptr())).attr(run), function_and_arguments...);
  }

  const py::object module_;
};

inline ops::PromoteEvery promote_every_of(py::handle value) {
  const bool is_text = PyUnicode_Check(value.ptr());
  if (is_text && PyUnicode_CompareWithASCIIString(value.ptr(), "auto") == 0) return {};
  const std::string repr = py::repr(value);
  if (value.is_none()) return {ops::PromoteEvery::kNever, 0, repr};
  if (!is_integer(value)) return {is_text ? ops::PromoteEvery::kOtherText : ops::PromoteEvery::kOtherType, 0, repr};
  // A huge number is clamped, but keeps its remainder, which decides whether it is valid.
  constexpr int64_t kHuge = int64_t(1) << 62;
  int64_t products = saturated_integer(value);
  if (products > kHuge) products = kHuge + saturated_integer(value.attr("__mod__")(kScaleBlockK));
  return {ops::PromoteEvery::kInteger, products, repr};
}

struct ParsedMatmulOptions {
  explicit ParsedMatmulOptions(const MatmulArguments& arguments) : blas(std::get<7>(arguments)) {
    const auto& [out_dtype, compute, autocast, accumulate, promote_every, split_k, emulate, module] = arguments;
    options = {out_dtype, compute, autocast, accumulate, promote_every_of(promote_every), split_k, {}, &blas};
    if (emulate) options.emulate = {emulate->first, py::repr(emulate->second)};
  }
  ParsedMatmulOptions(const ParsedMatmulOptions&) = delete;

  NumPyBlas blas;
  ops::MatmulOptions options;
};

}  // namespace mixprec::bindings
