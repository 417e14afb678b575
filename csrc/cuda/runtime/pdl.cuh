// Programmatic dependent launch (PDL): a kernel starts while the previous one is finishing, which hides launch latency.
#pragma once

#include "cuda/arch.hpp"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda {

__device__ __forceinline__ void pdl_wait() {
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
}

// Every thread of the kernel must begin with pdl_wait.
template <class... Parameters>
void launch_pdl(void (*kernel)(Parameters...), LaunchShape shape, Stream stream,
                const std::type_identity_t<Parameters>&... arguments) {
  cudaLaunchAttribute attribute{cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  shape.attributes = &attribute;
  shape.attribute_count = arch_of(device_info(stream.device).capability).has_pdl;
  launch(kernel, shape, stream, arguments...);
}

}  // namespace mixprec::cuda
