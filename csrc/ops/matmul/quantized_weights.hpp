// How a GPU multiplies by a quantised B that must first become a 16-bit type: in one kernel, or panel by panel.
#pragma once

#include <functional>

#include "cuda/gemm/widening/widening.hpp"
#include "ops/matmul/problem.hpp"

namespace mixprec::ops {

// Whether the operand holds codes, which a 16-bit product must widen.
bool must_widen(const GemmProblem& problem, const GemmOperand& operand);

// B's description for the widening kernels, if they take its format and blocks and should be faster than panels.
std::optional<cuda::gemm::widening::Weights> widening_weights(const GemmProblem& problem);

// Cuts the product along N, and calls `multiply` on each part, whose B is decoded. The scratch of one part is freed
// before the next is made.
void for_each_panel(OpContext& ctx, const GemmProblem& problem, const std::function<void(GemmProblem&)>& multiply);

}  // namespace mixprec::ops
