#include "ops/rowwise/elementwise.hpp"

namespace mixprec::ops {

TensorView elementwise(OpContext& ctx, ElementwiseFunction function, const TensorView& x, double exponent,
                       const OutputOptions& options) {
  const KernelOutput y(ctx, options, x.shape, ctx.dtype_of("x", x));
  launch_elementwise(
      ctx,
      {.function = function, .x = kernel_input(ctx, x), .out = y.elements(), .count = x.size(), .exponent = exponent});
  return y.finish();
}

}  // namespace mixprec::ops
