// Sends an operation to the back end that `where` names.
#pragma once

#include "bindings/descriptors.hpp"
#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"

namespace mixprec::bindings {

template <class Function>
void def_launch(py::module_& module, const char* name, Function function) {
  module.def(name, function, WithoutGil());
}

#ifdef MIXPREC_WITH_CUDA
#define MIXPREC_RUN(name, where, op) run(cpu::name, cuda::name, where, op)

template <class Op>
void run(void (*on_cpu)(const Op&), void (*on_gpu)(const Op&, cuda::Stream), Where where, const Op& op) {
  if (where.first < 0) return on_cpu(op);
  const cuda::DeviceGuard guard(where.first);
  on_gpu(op, unpack(where));
}
#else
// Python turns GPU arrays away before they get here.
#define MIXPREC_RUN(name, where, op) (void(where), cpu::name(op))
#endif

}  // namespace mixprec::bindings
