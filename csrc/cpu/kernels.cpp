#include "cpu/kernels.hpp"

namespace mixprec::cpu::MIXPREC_LEVEL {

extern const Kernels kKernels{cast, ulp, amax, quantize, dequantize, matmul};

}  // namespace mixprec::cpu::MIXPREC_LEVEL
