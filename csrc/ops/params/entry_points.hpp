// The operations that both back ends offer, each a function of one structure of arguments.
#pragma once

#define MIXPREC_FOR_EACH_OPERATION(X)                 \
  X(cast, CastOp)                                     \
  X(round_to, RoundOp)                                \
  X(ulp, UlpOp)                                       \
  X(amax, AmaxOp)                                     \
  X(quantize, QuantizeOp)                             \
  X(quantize_with_transpose, QuantizeWithTransposeOp) \
  X(close_step, CloseStepOp)                          \
  X(dequantize, DequantizeOp)                         \
  X(block_quantize, BlockQuantizeOp)                  \
  X(block_dequantize, BlockDequantizeOp)              \
  X(rowwise, RowwiseOp)                               \
  X(elementwise, ElementwiseOp)                       \
  X(swiglu, SwigluOp)                                 \
  X(quantize_swiglu, QuantizeSwigluOp)                \
  X(sum, SumOp)                                       \
  X(unscale_check_norm, UnscaleCheckNormOp)           \
  X(multi_tensor_scale, MultiTensorScaleOp)           \
  X(adamw, AdamOp)                                    \
  X(store_word, StoreWordOp)                          \
  X(update_scale, UpdateScaleOp)                      \
  X(scale_loss, ScaleLossOp)                          \
  X(exponent_histogram, ExponentHistogramOp)          \
  X(lost_updates, LostUpdatesOp)                      \
  X(elementwise_abs, AbsOp)

namespace mixprec {

#define MIXPREC_DECLARE_ARGUMENTS(name, Op) struct Op;
MIXPREC_FOR_EACH_OPERATION(MIXPREC_DECLARE_ARGUMENTS)

}  // namespace mixprec
