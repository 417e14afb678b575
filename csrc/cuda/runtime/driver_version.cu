#include "cuda/runtime/check.hpp"
#include "cuda/runtime/driver_version.hpp"

namespace mixprec::cuda {

int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "asking for the driver's version");
  return version;
}

}  // namespace mixprec::cuda
