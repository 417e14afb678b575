// The table of one instruction set's kernels. runtime/isa_dispatch.cpp chooses among the tables.
#include "cpu/kernel_table.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

#define MIXPREC_NAME_KERNEL(name, Op) name,
extern const Kernels kKernels{MIXPREC_FOR_EACH_OPERATION(MIXPREC_NAME_KERNEL) matmul, packed_matmul};

}  // namespace mixprec::cpu::MIXPREC_ISA
