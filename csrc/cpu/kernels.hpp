// The operations that are compiled once per instruction set, each time in the namespace that
// MIXPREC_LEVEL names.
//
// Those files must not instantiate anything that another level could instantiate too, such as a
// standard container or algorithm: the linker keeps one copy, and it may be the AVX-512 one.
#pragma once

#include "cpu/tensor_core.hpp"
#include "numerics/operations.hpp"

namespace mixprec::cpu {

struct Kernels {
  void (*cast)(const CastOp&);
  void (*ulp)(const UlpOp&);
  void (*amax)(const AmaxOp&);
  void (*quantize)(const QuantizeOp&);
  void (*dequantize)(const DequantizeOp&);
  void (*matmul)(const MatmulOp&, const TensorCore&, const float*);
};

#ifdef MIXPREC_LEVEL
namespace MIXPREC_LEVEL {
void cast(const CastOp& op);
void ulp(const UlpOp& op);
void amax(const AmaxOp& op);
void quantize(const QuantizeOp& op);
void dequantize(const DequantizeOp& op);
void matmul(const MatmulOp& op, const TensorCore& core, const float* start);
}  // namespace MIXPREC_LEVEL
#endif

}  // namespace mixprec::cpu
