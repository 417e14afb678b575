// The CPU's im2col.
#pragma once

#include "ops/params/conv.hpp"

namespace mixprec::cpu {

void unfold(const UnfoldOp& op);

}  // namespace mixprec::cpu
