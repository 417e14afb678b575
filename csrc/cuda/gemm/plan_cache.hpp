// Finds the plan for each GEMM, and remembers it.
#pragma once

#include "cuda/gemm/heuristics.hpp"

namespace mixprec::cuda::gemm {

// The cheapest plan for a main pass, unless this thread has forced a choice. Throws if no kernel supports the GEMM.
Plan choose_plan(const MatmulOp& op, Gpu gpu);

// For tests: makes every GEMM on this thread use one choice, or fail.
void force_choice(std::optional<Choice> choice);

}  // namespace mixprec::cuda::gemm
