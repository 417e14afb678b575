#include "cpu/kernel_table.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

// No operator launches these yet.
void block_quantize(const BlockQuantizeOp&) { __builtin_trap(); }
void block_dequantize(const BlockDequantizeOp&) { __builtin_trap(); }

}  // namespace mixprec::cpu::MIXPREC_ISA
