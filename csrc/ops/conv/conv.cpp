// The checks of a convolution, its types and the layouts of its results, and its gradients as further products.
#include "ops/conv/conv.hpp"

#include <numeric>

#include "ops/conv/products.hpp"
#include "ops/memory.hpp"
#include "ops/reduce.hpp"

namespace mixprec::ops {
namespace {

struct NamedView {
  const char* name;
  const TensorView& view;
};

// (N, C, H, W) or (C, H, W), viewed as (N, H, W, C).
TensorView as_images(const TensorView& view) {
  return (view.ndim() == 4 ? view : *view.reshaped(Dims{1} + view.shape)).permuted({0, 2, 3, 1});
}

// (K, C, R, S), viewed as (groups, K / groups, R, S, C).
TensorView as_filters(const TensorView& weight, int64_t groups) {
  return weight.reshaped(Dims{groups, weight.shape[0] / groups} + weight.shape.without_first(1))
      ->permuted({0, 1, 3, 4, 2});
}

// An array with one channel, or with one pixel, can be contiguous too, and then does not count.
bool is_channels_last(const TensorView& view) {
  return !view.is_contiguous() && view.shape[-3] > 1 && view.strides[-3] == view.item_bytes();
}

TensorView new_result(OpContext& ctx, const Dims& shape, DType dtype, bool channels_last) {
  if (!channels_last || shape.product() == 0) return ctx.output({}, shape, dtype);
  const ItemType& item = item_type(dtype);
  const int64_t bytes = bytes_of(shape, item), pixel = shape[-3] * item.bytes, row = shape[-1] * pixel;
  const Dims strides{shape[-2] * row, item.bytes, row, pixel};
  return ctx.strided_output(shape, strides.without_first(4 - shape.size()), item, bytes);
}

// Clears a view whose elements fill its span.
void clear(OpContext& ctx, const TensorView& view) {
  if (view.device == kCpu)
    std::fill_n(view.data, view.size() * view.item_bytes(), 0);
  else
    ctx.clear(view);
}

// The shapes of a convolution, checked.
class Geometry {
 public:
  Geometry(const OpContext& ctx, const TensorView& x, const TensorView& weight, const ConvOptions& options) {
    const Dims &input = x.shape, &filters = weight.shape;
    if (input.size() != 3 && input.size() != 4)
      ctx.fail("x has shape ", input, "; pass an array of shape (N, C, H, W) or (C, H, W)");
    if (filters.size() != 4 || filters.product() == 0)
      ctx.fail("weight has shape ", filters,
               "; pass an array of shape (outputs, inputs / groups, height, width), with no 0");
    if (input[-1] == 0 || input[-2] == 0) ctx.fail("x has shape ", input, "; pass images with a pixel or more");
    const int64_t groups = options.groups;
    if (filters[0] % groups)
      ctx.fail("groups is ", groups, ", but weight has shape ", filters, "; pass a divisor of its ", filters[0],
               " filters");
    if (input[-3] != filters[1] * groups) {
      const bool looks_transposed = input[-1] == filters[1] * groups;
      ctx.fail("x has ", input[-3], " channels, in shape ", input, ", but weight has shape ", filters,
               " and groups is ", groups, "; pass an x with ", filters[1] * groups,
               " channels on its third axis from the end", looks_transposed ? ", as moveaxis(x, -1, -3) has" : "");
    }
    y = axis_of(ctx, input, filters, options, 0);
    this->x = axis_of(ctx, input, filters, options, 1);
    out_shape = input.without_last(3) + Dims{filters[0], y.outputs, this->x.outputs};

    const double images = input.without_last(3).product();
    if (images * std::max(input[-2] * input[-1], out_shape[-2] * out_shape[-1]) > kMostGemmLength)
      ctx.fail("x has shape ", input, ", and it or the result has about 2^31 pixels or more; split the batch");
    if (double(filters[2]) * filters[3] * round_up(std::max(filters[0], input[-3]), 64) > kMostGemmLength / 2)
      ctx.fail("weight has shape ", filters, ", with about 2^30 taps times channels or more; split the channels");
  }

  WindowAxis y, x;
  Dims out_shape;

 private:
  static WindowAxis axis_of(const OpContext& ctx, const Dims& input, const Dims& filters, const ConvOptions& options,
                            int axis) {
    const int64_t length = input[axis - 2], taps = filters[axis + 2];
    const int64_t stride = options.stride[axis], dilation = options.dilation[axis];
    if (length > kMostImageLength) ctx.fail("x has shape ", input, "; pass images of at most 2^24 pixels a side");
    if (!options.padding && stride > 1)
      ctx.fail("padding is 'same' but stride is ", stride, "; pass the padding as numbers");
    if (taps - 1 > kMostImageLength / dilation)
      ctx.fail("weight has shape ", filters, " and dilation is ", dilation,
               "; pass filters that span at most 2^24 pixels");
    const int64_t span = (taps - 1) * dilation + 1;
    // An odd amount of "same" padding has its extra pixel at the end.
    const int64_t padding = options.padding ? 2 * (*options.padding)[axis] : span - 1;
    if (span > length + padding)
      ctx.fail("weight has shape ", filters, ", and spans ", span, axis ? " columns" : " rows", " at dilation ",
               dilation, ", but x has only ", length + padding,
               " with its padding; pass a smaller weight, or more padding");
    const int64_t outputs = (length + padding - span) / stride + 1;
    return {int(length),        int(outputs), int(taps), int(outputs > 1 ? stride : 1), int(taps > 1 ? dilation : 1),
            int(-(padding / 2))};
  }
};

// The type that the operands take before they are multiplied, by matmul's rules.
DType compute_type(const OpContext& ctx, std::initializer_list<NamedView> operands, const MatmulOptions& options) {
  if (options.emulate && ctx.on_gpu())
    ctx.fail("emulate=", options.emulate->repr, " runs on the CPU; leave it out, or pass host arrays and no device");
  const NamedView* widest = operands.begin();
  for (const NamedView& operand : operands) {
    if (is_fp8(ctx.dtype_of(operand.name, operand.view)))
      ctx.fail<TypeError>(operand.name, " has dtype ", *operand.view.item, "; cast it to bf16 or fp16");
    if (operand.view.item_bytes() > widest->view.item_bytes()) widest = &operand;
  }
  const std::optional<DType> asked = options.compute ? options.compute : options.autocast;
  const DType compute = asked.value_or(widest->view.dtype());
  if (!asked && compute == DType::kFp64 && (options.emulate || ctx.on_gpu()))
    ctx.fail<TypeError>(widest->name, " is ", *widest->view.item,
                        ", which tensor cores must round; allow that with compute='fp32', 'tf32', 'bf16' or 'fp16'");
  for (const auto& [name, view] : operands)
    if (!asked && is_half(compute) && view.dtype() != compute)
      ctx.fail<TypeError>(widest->name, " is ", name_of(compute), " and ", name, " is ", name_of(view.dtype()),
                          "; pass compute='bf16', 'fp16', 'tf32' or 'fp32'");
  if (options.emulate && options.emulate->gpu == cpu::Gpu::kV100 && compute != DType::kFp16)
    ctx.fail("emulate is 'v100', which has no ",
             compute == DType::kFp32 ? "tf32 for float32 products" : name_of(compute),
             "; pass compute='fp16' or a later GPU");
  return compute;
}

// The widest type that a sum has.
DType sum_type(DType compute) { return compute == DType::kFp64 ? compute : DType::kFp32; }

DType checked_type(const OpContext& ctx, const char* name, const TensorView& view, DType compute) {
  const DType dtype = ctx.dtype_of(name, view);
  if (!WideTypes::contains(dtype) && dtype != sum_type(compute))
    ctx.fail<TypeError>(name, " has dtype ", *view.item, "; pass an array of float32, bfloat16 or float16");
  return dtype;
}

// The pixels of x along one axis that lie a stride apart. They all meet the same taps, so their gradient is a
// convolution of dy with stride 1, in which those taps step backward.
struct Phase {
  int first_pixel, first_tap, tap_step;
  WindowAxis of_dy;
};

// Those that meet any tap.
std::vector<Phase> phases_of(const WindowAxis& axis) {
  const int common = std::gcd(axis.stride, axis.dilation), tap_step = axis.stride / common;
  std::vector<Phase> phases;
  for (int tap = 0; tap < std::min(axis.taps, tap_step); ++tap) {
    const int position = axis.position(0, tap), pixel = (position % axis.stride + axis.stride) % axis.stride;
    if (pixel >= axis.length) continue;
    const int pixels = ceil_div(axis.length - pixel, axis.stride), taps = ceil_div(axis.taps - tap, tap_step);
    phases.push_back({pixel,
                      tap,
                      tap_step,
                      {axis.outputs, pixels, taps, 1, -axis.dilation / common, (pixel - position) / axis.stride}});
  }
  return phases;
}

TensorView stepped(TensorView view, int axis, int64_t first, int64_t step) {
  view.data += first * view.strides[axis];
  view.shape[axis] = ceil_div(view.shape[axis] - first, step);
  view.strides[axis] *= step;
  return view;
}

// `dy` is laid out, and `dx` is new.
void input_gradient(OpContext& ctx, const ConvProducts& products, const Geometry& geometry, const TensorView& dy,
                    const TensorView& filters, DType compute, const TensorView& dx) {
  const OpContext::ScratchScope scope(ctx);
  const auto& [y, x, _] = geometry;
  const std::vector<Phase> rows = phases_of(y), columns = phases_of(x);
  const DType dtype = dx.dtype() == DType::kFp64 ? sum_type(compute) : dx.dtype();
  const bool writes_dx = dx.device == ctx.device() && dx.is_contiguous() && dtype == dx.dtype();
  const TensorView staged = writes_dx ? dx : ctx.scratch(dx.shape, dtype);
  if (std::ssize(rows) < std::min(y.stride, y.length) || std::ssize(columns) < std::min(x.stride, x.length))
    ctx.clear(staged);

  const TensorView transposed = ctx.fetch(filters).permuted({0, 4, 2, 3, 1});
  for (const Phase& row : rows)
    for (const Phase& column : columns) {
      const OpContext::ScratchScope phase_scope(ctx);
      const TensorView taps =
          stepped(stepped(transposed, 2, row.first_tap, row.tap_step), 3, column.first_tap, column.tap_step);
      const TensorView pixels = stepped(stepped(staged, 1, row.first_pixel, y.stride), 2, column.first_pixel, x.stride);
      products.convolve(dy, row.of_dy, column.of_dy, products.lay_out_filters(taps), std::nullopt, pixels);
    }
  ctx.deliver(dtype == dx.dtype() ? staged : convert(ctx, staged, dx.dtype()), dx);
}

}  // namespace

TensorView conv2d(OpContext& ctx, const TensorView& x, const TensorView& weight, const std::optional<TensorView>& bias,
                  const ConvOptions& options, const Out& out) {
  const MatmulOptions& product = options.product;
  const DType compute = compute_type(ctx, {{"x", x}, {"weight", weight}}, product);
  const Geometry geometry(ctx, x, weight, options);
  if (bias) {
    ctx.check_shape("bias", *bias, {weight.shape[0]}, "with an element for each filter");
    checked_type(ctx, "bias", *bias, compute);
  }
  if (product.out_dtype == DType::kFp64 && compute != DType::kFp64)
    ctx.fail("out_dtype is 'fp64'; pass 'fp32', 'bf16' or 'fp16', or the dtype");
  const DType natural = x.dtype() == weight.dtype() && is_half(x.dtype()) ? x.dtype() : sum_type(compute);
  const DType out_type = product.out_dtype ? *product.out_dtype
                         : out             ? checked_type(ctx, "out", *out, compute)
                                           : product.autocast.value_or(natural);
  const TensorView target =
      out ? ctx.output(out, geometry.out_shape, out_type)
          : new_result(ctx, geometry.out_shape, out_type, is_channels_last(x) || is_channels_last(weight));
  if (target.size() == 0) return target;

  const ConvProducts products(ctx, compute, options.groups, product);
  const TensorView images = products.lay_out_images(as_images(x));
  const TensorView filters = products.lay_out_filters(as_filters(weight, options.groups));
  products.convolve(images, geometry.y, geometry.x, filters, bias, as_images(target));
  return target;
}

ConvGradients conv2d_backward(OpContext& ctx, const TensorView& dy, const TensorView& x, const TensorView& weight,
                              const ConvOptions& options, std::array<bool, 3> wanted) {
  const DType compute = compute_type(ctx, {{"dy", dy}, {"x", x}, {"weight", weight}}, options.product);
  const Geometry geometry(ctx, x, weight, options);
  ctx.check_shape("dy", dy, geometry.out_shape, "that of conv2d's result with these options");
  ConvGradients gradients;
  auto& [dx, dweight, dbias] = gradients;
  if (wanted[0]) dx = new_result(ctx, x.shape, x.dtype(), is_channels_last(x));
  if (wanted[1]) dweight = new_result(ctx, weight.shape, sum_type(compute), is_channels_last(weight));

  const ConvProducts products(ctx, compute, options.groups, options.product);
  TensorView terms = ctx.fetch(as_images(dy));
  if (dy.size() == 0) {
    if (dweight) clear(ctx, *dweight);
  } else if (dx || dweight) {
    const TensorView laid_dy = products.lay_out_images(terms);
    if (laid_dy.item == dy.item && laid_dy.shape == terms.shape) terms = laid_dy;
    if (dx)
      input_gradient(ctx, products, geometry, laid_dy, as_filters(weight, options.groups), compute, as_images(*dx));
    if (dweight) {
      const OpContext::ScratchScope scope(ctx);
      products.weight_gradient(products.lay_out_images(as_images(x)), geometry.y, geometry.x, laid_dy,
                               as_filters(*dweight, options.groups));
    }
  }
  if (wanted[2]) {
    if (dy.dtype() != sum_type(compute) && (dy.dtype() == DType::kFp64 || compute == DType::kFp64))
      terms = convert(ctx, terms, sum_type(compute));
    dbias = sum(ctx, terms, {.result = SumOp::kSum, .axes = Dims{0, 1, 2}, .method = SumOp::kPairwise}, {});
  }
  return gradients;
}

}  // namespace mixprec::ops
