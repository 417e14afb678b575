// The CPU back end. Results depend on neither the thread count nor the instruction set.
#pragma once

#include <string>
#include <vector>

#include "cpu/gemm/emulate/tensor_core.hpp"
#include "ops/params/copy.hpp"
#include "ops/params/entry_points.hpp"
#include "ops/params/matmul.hpp"

namespace mixprec::cpu {

#define MIXPREC_DECLARE_ON_CPU(name, Op) void name(const Op& op);
MIXPREC_FOR_EACH_OPERATION(MIXPREC_DECLARE_ON_CPU)
void copy(const CopyOp& op);

// Emulates the GEMM as the tensor core `core` computes it. `start` is null, or the float32 [m, n] values that the first
// accumulator starts from: the C of the hardware's D = A * B + C.
void matmul(const MatmulOp& op, const TensorCore& core, const float* start);

// The instruction sets that this machine can run, best last. The best is in use until told otherwise.
std::vector<std::string> isas();
std::string get_isa();
void set_isa(const std::string& name);

}  // namespace mixprec::cpu
