// The families of GEMM kernels. A family is a folder that holds its configs, its cost rules and its kernel.
//
// To add a GPU generation, write its folder, list its Family below, name the folder in a row of cuda/arch.hpp, and
// call add_gemm_family in CMakeLists.txt. sm90/heuristics.hpp explains each member that a Family must have.
#pragma once

#include <stdexcept>
#include <string>

#include "cuda/arch.hpp"
#include "cuda/gemm/sm80/heuristics.hpp"
#include "cuda/gemm/sm90/heuristics.hpp"

namespace mixprec::cuda::gemm {

// A kernel has an index within its family, and a number that counts through all the families in this list's order.
template <class... Family>
struct FamilyList {
  static constexpr int kKernelCount = (std::size(Family::kKernels) + ...);

  // Calls body.template operator()<Family>(number of its first kernel) for the family that `arch` runs.
  template <class Body>
  static void visit(const ArchSpec& arch, Body body) {
    const bool found = any_of([&]<class Each>(int first) {
      if (Each::kName != arch.gemm_family) return false;
      body.template operator()<Each>(first);
      return true;
    });
    if (!found) throw std::logic_error(std::string("there is no GEMM family named ") + arch.gemm_family);
  }

  // Calls body.template operator()<Family>(index) for the kernel with this number.
  template <class Body>
  static void visit_kernel(int kernel, Body body) {
    const bool found = any_of([&]<class Each>(int first) {
      if (kernel < first || kernel - first >= std::ssize(Each::kKernels)) return false;
      body.template operator()<Each>(kernel - first);
      return true;
    });
    if (!found) throw std::logic_error("there is no GEMM kernel number " + std::to_string(kernel));
  }

 private:
  // Tries each family in turn, with the number of its first kernel, until `accepts` returns true.
  template <class Accepts>
  static bool any_of(Accepts accepts) {
    int first = 0;
    return ((accepts.template operator()<Family>(first) || (first += std::size(Family::kKernels), false)) || ...);
  }
};

using Families = FamilyList<sm90::Family, sm80::Family>;

}  // namespace mixprec::cuda::gemm
