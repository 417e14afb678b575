// What a GEMM does with the tensor core's sums, written once for the GPU kernels and the CPU's emulator. Each step is
// one float32 operation, so the build must not contract them (-ffp-contract=off, --fmad=false). `Real` is a float on a
// GPU, and a vector of floats on the CPU.
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec {

// The elements of K that share one scale, when scales vary along K.
constexpr int kScaleBlockK = 128;

enum class Accumulation : int {
  kChained,      // The tensor core accumulates all of K. The epilogue applies the scales, which are constant along K.
  kPromoted,     // Partial sums start from zero and are added in float32. The epilogue applies the scales.
  kBlockScaled,  // Each partial sum of kScaleBlockK products is scaled as it is added.
};

// The scale of one output, from the scale of its row of A and the scale of its row of B.
template <class Real>
MIXPREC_INLINE Real combine_scales(Real a, Real b) {
  return a * b;
}

// Adds a partial sum to the accumulator in float32. Split-K adds its splits in the same way, in K order.
template <class Real>
MIXPREC_INLINE Real promote(Real acc, Real partial) {
  return acc + partial;
}

// Scales a partial sum and adds it to the accumulator, with one rounding.
template <class Real>
MIXPREC_INLINE Real promote_scaled(Real acc, Real partial, Real scale) {
  if constexpr (std::is_same_v<Real, float>) {
    return __builtin_fmaf(partial, scale, acc);
  } else {
    for (unsigned i = 0; i < sizeof(Real) / sizeof(float); ++i) acc[i] = promote_scaled(acc[i], partial[i], scale[i]);
    return acc;
  }
}

// The epilogue: out = round(acc * (a_scale * b_scale) + bias + C).
//
// This function fixes the order of the steps and their arithmetic. A Fragment holds some finished accumulators, and
// knows only where each step's operands are and how to store the result. It provides two scopes:
//
//   with_vectors(steps)   Calls steps(vectors) while the scales and the bias can be read. The rows after the last group
//                         of a grouped GEMM have neither, and must be left as they are.
//     .apply_scales(op)   Sets each acc to op(acc, a_scale, b_scale), if there are scales that are constant along K.
//     .apply_bias(op)     Sets each acc to op(acc, bias), if there is a bias.
//   with_output(steps)    Calls steps(output), where `output` may be specialised for the dtype of C and the output.
//     .apply_c(op)        Sets each acc to op(acc, c), if there is a C.
//     .store()            Rounds each acc to the output's dtype and writes it.
//
// An elementwise step such as an activation belongs here, between two of these calls. A quantising store takes the
// place of the last call.
template <class Fragment>
MIXPREC_INLINE void run_epilogue(Fragment&& fragment) {
  const auto scale = [](auto acc, auto a_scale, auto b_scale)
                         MIXPREC_INLINE_LAMBDA { return acc * combine_scales(a_scale, b_scale); };
  const auto add = [](auto acc, auto term) MIXPREC_INLINE_LAMBDA { return acc + term; };
  fragment.with_vectors([&](auto&& vectors) MIXPREC_INLINE_LAMBDA {
    vectors.apply_scales(scale);
    vectors.apply_bias(add);
  });
  fragment.with_output([&](auto&& output) MIXPREC_INLINE_LAMBDA {
    output.apply_c(add);
    output.store();
  });
}

}  // namespace mixprec
