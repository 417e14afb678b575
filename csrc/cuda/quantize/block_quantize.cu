#include <stdexcept>

#include "cuda/cuda.hpp"

namespace mixprec::cuda {

void block_quantize(const BlockQuantizeOp&, Stream) { throw std::runtime_error("no GPU kernel for this format"); }
void block_dequantize(const BlockDequantizeOp&, Stream) { throw std::runtime_error("no GPU kernel for this format"); }

}  // namespace mixprec::cuda
