// The operations that are compiled once per instruction set, each time in the namespace that
// MIXPREC_ISA names.
//
// Those files must not instantiate anything that the build for another instruction set could instantiate too, such as a
// standard container or algorithm: the linker keeps one copy, and it may be the AVX-512 one.
#pragma once

#include "cpu/gemm/emulate/tensor_core.hpp"
#include "ops/params/entry_points.hpp"
#include "ops/params/matmul.hpp"

namespace mixprec::cpu {

struct PackedMatmulOp;

struct Kernels {
#define MIXPREC_KERNEL_POINTER(name, Op) void (*name)(const Op&);
  MIXPREC_FOR_EACH_OPERATION(MIXPREC_KERNEL_POINTER)
  void (*matmul)(const MatmulOp&, const TensorCore&, const float*);
  bool (*packed_matmul)(const PackedMatmulOp&);
};

#ifdef MIXPREC_ISA
namespace MIXPREC_ISA {
#define MIXPREC_DECLARE_KERNEL(name, Op) void name(const Op& op);
MIXPREC_FOR_EACH_OPERATION(MIXPREC_DECLARE_KERNEL)
void matmul(const MatmulOp& op, const TensorCore& core, const float* start);
bool packed_matmul(const PackedMatmulOp& op);
}  // namespace MIXPREC_ISA
#endif

}  // namespace mixprec::cpu
