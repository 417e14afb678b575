// The CPU back end. Results depend on neither the thread count nor the instruction set.
#pragma once

#include <string>
#include <vector>

#include "cpu/tensor_core.hpp"
#include "numerics/operations.hpp"
#include "numerics/strided.hpp"

namespace mixprec::cpu {

void copy(const CopyOp& op);
void cast(const CastOp& op);
void ulp(const UlpOp& op);
void amax(const AmaxOp& op);
void quantize(const QuantizeOp& op);
void dequantize(const DequantizeOp& op);

// The product as `core` computes it. `start` is null, or the float32 [m, n] values that the first
// chain starts from: the C of the hardware's D = A * B + C.
void matmul(const MatmulOp& op, const TensorCore& core, const float* start);

// The instruction sets that this machine can run, best last. The best is in use until told otherwise.
std::vector<std::string> levels();
std::string get_level();
void set_level(const std::string& name);

}  // namespace mixprec::cpu
