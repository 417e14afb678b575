#pragma once

namespace mixprec::cuda {

// The newest CUDA that the driver supports, as 12080 for 12.8; or 0 if there is no driver.
int driver_version();

}  // namespace mixprec::cuda
