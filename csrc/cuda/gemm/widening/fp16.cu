// The widening kernels for fp16 activations.
#include "cuda/gemm/widening/kernel.cuh"

namespace mixprec::cuda::gemm::widening {

template void launch_kernel<DType::kFp16>(const Arguments&, Tile, const Context&, Stream);

}  // namespace mixprec::cuda::gemm::widening
