// The table of GPU families, for Python. A build without CUDA has it too.
#include "cuda/arch.hpp"

#include "bindings/bindings.hpp"

namespace mixprec::bindings {

void bind_arch(py::module_& module) {
  using cuda::ArchSpec;
  py::class_<ArchSpec>(module, "ArchSpec", py::module_local())
      .def_readonly("name", &ArchSpec::name)
      .def_readonly("code", &ArchSpec::code)
      .def_readonly("has_fp8_mma", &ArchSpec::has_fp8_mma)
      .def_readonly("has_tma", &ArchSpec::has_tma)
      .def_readonly("has_clusters", &ArchSpec::has_clusters)
      .def_readonly("has_pdl", &ArchSpec::has_pdl)
      .def_readonly("is_portable", &ArchSpec::is_portable)
      .def_readonly("gemm_family", &ArchSpec::gemm_family)
      .def_readonly("mma_instruction", &ArchSpec::mma_instruction);
  // The rows have static storage, so Python may refer to them without owning them.
  module.attr("ARCH_SPECS") = py::tuple(py::cast(std::to_array(cuda::kArchSpecs), py::return_value_policy::reference));
  module.def("arch_of", cuda::arch_of, py::return_value_policy::reference);
}

}  // namespace mixprec::bindings
