// The options of casts and GEMMs that Linear shares with the public functions.
#pragma once

#include "bindings/call.hpp"
#include "ops/cast.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/quantize.hpp"

namespace mixprec::bindings {

inline ScaleRule scale_rule(DType dtype, int margin = 0, double amax_floor = 0, bool power_of_two = false) {
  return {std::ldexp(format_of(dtype).max(), -margin), ops::to_float32(amax_floor), power_of_two};
}

// It calls mixprec/_ops/blas.py.
class NumPyBlas final : public ops::Blas {
 public:
  void multiply(const ops::TensorView& a, const ops::TensorView& b, const ops::TensorView* bias,
                const ops::TensorView& result, int64_t k_per_split) override {
    static const py::handle small = interned("multiply_small"), any = interned("multiply");
    constexpr int64_t kFewProducts = 1 << 17;  // So few need no pieces, and Python's part of the time would show.
    if (!bias && !k_per_split && result.ndim() == 2 && result.dtype() == DType::kFp32 &&
        result.size() * a.shape[-1] <= kFewProducts)
      return quietly(hooks().blas.attr(small), as_numpy(a), as_numpy(b), as_numpy(result));
    quietly(hooks().blas.attr(any), as_numpy(a), as_numpy(b), bias ? as_numpy(*bias) : py::none(), as_numpy(result),
            py::int_(k_per_split));
  }

  void add(const ops::TensorView& result, const ops::TensorView& term) override {
    quietly(hooks().blas.attr("add"), as_numpy(result), as_numpy(term));
  }

 private:
  // Only one thread at a time may be inside a context, so each call enters a copy.
  void quietly(const auto&... function_and_arguments) const {
    static const py::handle run = interned("run"), quiet = interned("QUIET");
    called(owned(PyContext_Copy(hooks().blas.attr(quiet).ptr())).attr(run), function_and_arguments...);
  }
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
