// Finds the plan for each GEMM, and remembers it.
#pragma once

#include "cuda/gemm/heuristics.hpp"

namespace mixprec::cuda::gemm {

// The plan for a main pass: the one that this thread has forced, else the one in the device's table of tuned plans,
// else the cost model's. Throws if no kernel supports the GEMM. Without a device, no table is used.
Plan choose_plan(const MatmulOp& op, Gpu gpu, int device = -1);

// For tests: makes every GEMM on this thread use one choice, or fail.
void force_choice(std::optional<Choice> choice);
bool is_choice_forced();

}  // namespace mixprec::cuda::gemm
