// Some kernels branch on a dtype at run time, in code that cannot throw, and take their last case for granted. Both
// back ends call these checks before such a kernel. They throw as DTypeList::visit does, which guards all other
// kernels.
#pragma once

#include "ops/params/entry_points.hpp"

namespace mixprec {

void check_dtypes(const RowwiseOp& op);
void check_dtypes(const ElementwiseOp& op);
void check_dtypes(const SumOp& op);
void check_dtypes(const UnscaleCheckNormOp& op);
void check_dtypes(const MultiTensorScaleOp& op);
void check_dtypes(const AdamOp& op);

}  // namespace mixprec
