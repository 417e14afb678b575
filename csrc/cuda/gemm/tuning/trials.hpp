// Times candidate plans on the GPU, on the operands of a real call. This header needs no CUDA toolkit.
#pragma once

#include "cuda/gemm/tuning/tuner.hpp"
#include "cuda/runtime/runtime.hpp"

namespace mixprec::cuda::gemm::tuning {

using Launch = std::function<void(const MatmulOp& main_pass, const Plan& plan, const Workspace& workspace)>;

// Queues the trials on the stream, and waits for nothing. They write only to scratch memory, so a GEMM that accumulates
// can be repeated, and a faulty plan cannot reach the caller's output.
std::unique_ptr<Trials> queue_trials(const MatmulOp& main_pass, const std::vector<Plan>& candidates, int rounds,
                                     const Launch& launch_plan, Stream stream, const Workspace& workspace);

}  // namespace mixprec::cuda::gemm::tuning
