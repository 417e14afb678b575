// Passes over lists of tensors, and the loss scaler. A list is a NumPy array of records with the C++ layout.
#include "bindings/run.hpp"
#include "numerics/adamw.hpp"

namespace mixprec::bindings {
namespace {

using ListTuple = std::pair<Address, int>;

template <class Tensor>
TensorList<Tensor> unpack_list(ListTuple list) {
  return {pointer<Tensor>(list.first), list.second};
}

void unscale_check_norm(Where where, ListTuple list, Address scale, std::tuple<Address, int, Address> listeners,
                        Address others, double max_norm, Address tile_squares, Address stats) {
  const auto [scaler, first_number, alarm] = listeners;
  const UnscaleCheckNormOp op{unpack_list<TensorEntry>(list),
                              pointer<float>(scale),
                              pointer<ScalerState>(scaler),
                              first_number,
                              pointer<SkipAlarm>(alarm),
                              pointer<double>(others),
                              max_norm,
                              pointer<double>(tile_squares),
                              pointer<GradStats>(stats)};
  MIXPREC_RUN(unscale_check_norm, where, op);
}

void multi_tensor_scale(Where where, ListTuple list, Address stats, double weight) {
  const MultiTensorScaleOp op{unpack_list<TensorEntry>(list), pointer<GradStats>(stats), narrowed(weight)};
  MIXPREC_RUN(multi_tensor_scale, where, op);
}

void adamw(Where where, ListTuple list, Address stats, uint64_t seed, bool stores_gradients, Address coefficients) {
  const AdamOp op{unpack_list<Parameter>(list), pointer<GradStats>(stats), seed, stores_gradients,
                  pointer<AdamCoefficients>(coefficients)};
  MIXPREC_RUN(adamw, where, op);
}

void store_word(Where where, Address target, uint64_t word) {
  const StoreWordOp op{pointer<uint64_t>(target), word};
  MIXPREC_RUN(store_word, where, op);
}

void update_scale(Where where, Address state, Address found, int found_bytes, Address mailbox) {
  const UpdateScaleOp op{pointer<ScalerState>(state), pointer(found), found_bytes, pointer<uint64_t>(mailbox)};
  MIXPREC_RUN(update_scale, where, op);
}

void scale_loss(Where where, Address state, Address losses, Address target, int64_t count) {
  const ScaleLossOp op{pointer<ScalerState>(state), pointer<float>(losses), pointer<float>(target), count};
  MIXPREC_RUN(scale_loss, where, op);
}

}  // namespace

void bind_training(py::module_& module) {
  module.attr("TILE_ELEMENTS") = kTileElements;
  module.attr("RECORD_BYTES") = std::map<std::string, size_t>{{"TensorEntry", sizeof(TensorEntry)},
                                                              {"Parameter", sizeof(Parameter)},
                                                              {"AdamCoefficients", sizeof(AdamCoefficients)},
                                                              {"GradStats", sizeof(GradStats)},
                                                              {"ScalerState", sizeof(ScalerState)}};
  def_launch(module, "launch_cast", [](Where where, ElementsTuple source, ElementsTuple target, int64_t count) {
    const CastOp op{unpack(source), unpack(target), count, {}, {}};
    MIXPREC_RUN(cast, where, op);
  });
  def_launch(module, "unscale_check_norm", unscale_check_norm);
  def_launch(module, "multi_tensor_scale", multi_tensor_scale);
  def_launch(module, "adamw", adamw);
  def_launch(module, "store_word", store_word);
  def_launch(module, "update_scale", update_scale);
  def_launch(module, "scale_loss", scale_loss);
}

}  // namespace mixprec::bindings
