// The products of mixprec.torch's packed layers. A step of generation makes hundreds of small ones, so each is one call
// that reads the layer's tensors directly.
#include "bindings/dlpack.hpp"
#include "bindings/ops/options.hpp"
#include "bindings/ops/quantized.hpp"
#include "cpu/runtime/openmp_team.hpp"

namespace mixprec::bindings {
namespace {

// Python makes one for each format and block, and keeps it.
class PackedProduct {
 public:
  // `openmp` holds the addresses of an OpenMpRuntime's functions.
  PackedProduct(py::handle scheme, ops::Block block, bool is_odd, py::handle library, const py::capsule& exchange_table,
                std::optional<std::pair<uintptr_t, uintptr_t>> openmp)
      : format_(find_quant_format(scheme)), block_(block), is_odd_(is_odd), reader_(library, exchange_table) {
    if (!format_ || !block_) throw py::value_error("a packed weight needs a known scheme and a block");
    if (openmp)
      openmp_ = {reinterpret_cast<decltype(openmp_->parallel)>(openmp->first),
                 reinterpret_cast<decltype(openmp_->get_max_threads)>(openmp->second)};
  }

  // x times the stored matrices or their transposes. `offsets` is None unless they are a stack.
  py::object multiply(py::handle x, py::handle codes, py::handle scales, py::handle tensor_scale, py::handle offsets,
                      py::handle bias, bool transposes, bool gives_float32) const {
    Call call("a packed layer");
    const ops::MatmulInput input{read(call, "input", x)};
    ops::QuantizedView weight{read_as(call, codes, ops::item_type(format_->code)),
                              read_as(call, scales, ops::item_type(format_->scale)), block_};
    if (!format_->is_plain_fp8()) weight.encoding = {format_, {format_->codes_per_byte() == 2 ? -1 : 0, is_odd_}};
    if (!tensor_scale.is_none())
      weight.encoding.tensor_scale = read_as(call, tensor_scale, ops::item_type(DType::kFp32));
    if (weight.codes.ndim() < 2 || weight.scales.ndim() < 2) call.fail("weight is no longer a matrix; load it again");
    if (transposes) weight = weight.transposed();
    const ops::MatmulInput matrix{weight.codes, weight.scales, weight.block, weight.encoding};
    const auto addend = bias.is_none() ? std::nullopt : std::optional(read(call, "bias", bias));
    ops::MatmulOptions options = plain_matmul_options(call.function(), py::none());
    if (gives_float32) options.out_dtype = DType::kFp32;

    const cpu::OpenMpTeamScope team(openmp_ ? &*openmp_ : nullptr);
    if (offsets.is_none()) return call.result(ops::matmul(call, input, matrix, addend, options, {}));
    return call.result(ops::grouped_matmul(call, input, matrix, read(call, "offsets", offsets), addend, options, {}));
  }

 private:
  // Python has seen that the tensors are plain, and that autograd is not recording.
  ops::TensorView read(Call& call, std::string_view name, py::handle tensor) const {
    std::optional<View> view = reader_.view_of(tensor);
    return view ? call.input(name, std::move(*view)) : call.input(name, tensor);
  }

  // A layer holds its codes and scales as integers, which no cast of the model changes.
  ops::TensorView read_as(Call& call, py::handle tensor, const ops::ItemType& item) const {
    ops::TensorView view = read(call, "weight", tensor);
    if (*view.item != (item.bytes == 1 ? ops::kByteItem : ops::kInt32Item))
      call.fail<ops::TypeError>("weight's codes or scales were converted to ", *view.item, "; load them again");
    view.item = &item;
    return view;
  }

  const QuantFormat* const format_;
  const ops::Block block_;
  const bool is_odd_;
  const ExchangeReader reader_;
  std::optional<cpu::OpenMpRuntime> openmp_;
};

}  // namespace

void bind_packed_weight(py::module_& module) {
  py::class_<PackedProduct>(module, "PackedProduct")
      .def(py::init<py::handle, ops::Block, bool, py::handle, const py::capsule&,
                    std::optional<std::pair<uintptr_t, uintptr_t>>>())
      .def("multiply", &PackedProduct::multiply);
}

}  // namespace mixprec::bindings
