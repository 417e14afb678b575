// The operations that both back ends offer, each a function of one structure of arguments.
#pragma once

#define MIXPREC_FOR_EACH_OPERATION(X)       \
  X(cast, CastOp)                           \
  X(round_to, RoundOp)                      \
  X(ulp, UlpOp)                             \
  X(amax, AmaxOp)                           \
  X(quantize, QuantizeOp)                   \
  X(quantize_with_transpose, TransposingOp) \
  X(close_step, CloseStepOp)                \
  X(dequantize, DequantizeOp)               \
  X(rows, RowsOp)                           \
  X(map, MapOp)                             \
  X(sum, SumOp)                             \
  X(survey, SurveyOp)                       \
  X(scale_list, ScaleListOp)                \
  X(adamw, AdamOp)                          \
  X(store_word, StoreWordOp)                \
  X(update_scale, UpdateScaleOp)            \
  X(scale_loss, ScaleLossOp)                \
  X(census, CensusOp)                       \
  X(lost_updates, LostUpdatesOp)            \
  X(absolute, AbsoluteOp)

namespace mixprec {

#define MIXPREC_DECLARE_ARGUMENTS(name, Op) struct Op;
MIXPREC_FOR_EACH_OPERATION(MIXPREC_DECLARE_ARGUMENTS)

}  // namespace mixprec
