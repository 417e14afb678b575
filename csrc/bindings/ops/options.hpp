// The options of casts and GEMMs that several bindings share.
#pragma once

#include "bindings/call.hpp"
#include "ops/cast.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/quantize.hpp"

namespace mixprec::bindings {

inline ScaleRule scale_rule(DType dtype, int margin = 0, double amax_floor = 0, bool power_of_two = false) {
  return {std::ldexp(format_of(dtype).max(), -margin), ops::to_float32(amax_floor), power_of_two};
}

// The operator checks float64, which only float64 operands allow.
inline std::optional<DType> product_type(const Argument& out_dtype) {
  const bool is_float64 = !out_dtype.value.is_none() && out_dtype.find_dtype() == DType::kFp64;
  return is_float64 ? DType::kFp64 : out_dtype.optional_dtype(kDTypesIn<WideTypes>);
}

inline std::optional<DType> compute_of(const Argument& compute) {
  return compute.optional_dtype({{DType::kFp32, DType::kTf32, DType::kBf16, DType::kFp16}});
}

class NumPyBlas final : public ops::Blas {
 public:
  void multiply(const ops::TensorView& a, const ops::TensorView& b, const ops::TensorView& result) override {
    static const py::handle matmul = interned("matmul");
    call_quietly(matmul, a, b, result);
    if (PyErr_CheckSignals()) throw py::error_already_set();
  }

  void add(const ops::TensorView& result, const ops::TensorView& term) override {
    static const py::handle add = interned("add");
    call_quietly(add, result, term, result);
  }

 private:
  // Runs a function of NumPy in a context where it ignores overflow. np.errstate would take longer.
  void call_quietly(py::handle name, const auto&... views) {
    static const py::handle run = interned("run");
    if (!quiet_) {
      numpy_ = py::module_::import("numpy").release();
      py::object context = owned(PyContext_New());
      context.attr(run)(numpy_.attr("seterr"), py::arg("all") = "ignore");
      quiet_ = context.release();
    }
    // Only one thread at a time may be inside a context, so each call enters a copy.
    called(owned(PyContext_Copy(quiet_.ptr())).attr(run), attribute(numpy_, name), as_numpy(views)...);
  }

  py::handle numpy_, quiet_;
};

// Those of a call that passes nothing but `emulate`, outside any autocast region.
inline ops::MatmulOptions plain_matmul_options(std::string_view function, py::handle emulate) {
  static NumPyBlas blas;
  ops::MatmulOptions options{.accumulate = false, .split_k = 1, .blas = &blas};
  if (!emulate.is_none())
    options.emulate = {called(hooks().tensor_core_model, py::str(function), emulate).cast<cpu::Gpu>(),
                       py::repr(emulate)};
  return options;
}

}  // namespace mixprec::bindings
