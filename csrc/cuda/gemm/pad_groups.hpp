#pragma once

#include "cuda/runtime/runtime.hpp"
#include "ops/params/pad_groups.hpp"

namespace mixprec::cuda {

void pad_groups(const PadGroupsOp& op, Stream stream);

}  // namespace mixprec::cuda
