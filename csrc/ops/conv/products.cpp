// Lays a convolution out, and runs it as an implicit GEMM, as a dense product, or in unfolded panels.
#include "ops/conv/products.hpp"

#include "cpu/runtime/unfold.hpp"
#include "cuda/conv/conv.hpp"
#include "numerics/tf32x3.hpp"
#include "ops/matmul/tf32_split.hpp"
#include "ops/memory.hpp"
#include "ops/reduce.hpp"

namespace mixprec::ops {
namespace {

// On tensor cores, and with one group, zeros pad each tap's channels to a multiple of this.
constexpr int64_t kChannelMultiple = 8;
constexpr int64_t kSectorBytes = 32;

// An axis of length 1 may have any stride, which no kernel should have to check.
int64_t stride_of(const TensorView& view, int axis) { return view.shape[axis] > 1 ? view.strides[axis] : 0; }

PixelStrides pixel_strides(const TensorView& images) {
  return {stride_of(images, 0), stride_of(images, 1), stride_of(images, 2)};
}

bool has_contiguous_channels(const TensorView& images) {
  return images.is_aligned() && (images.shape[-1] == 1 || images.strides[-1] == images.item_bytes());
}

// Whether TMA and cp.async can load each pixel's channels.
bool has_loadable_pixels(const TensorView& images) {
  for (int axis = 0; axis < 3; ++axis)
    if (images.shape[axis] > 1 && (images.strides[axis] <= 0 || images.strides[axis] % kVectorBytes)) return false;
  return has_contiguous_channels(images) && images.starts_on(kVectorBytes);
}

Windows windows_of(const TensorView& images, int groups, WindowAxis y, WindowAxis x) {
  return {images.data, int(images.item_bytes()),      int(images.shape[0]),
          groups,      int(images.shape[3] / groups), y,
          x,           pixel_strides(images),         images.shape[3] > 1 ? images.strides[3] : images.item_bytes()};
}

// The images as (groups, pixels, channels of a group), if their pixels are evenly spaced.
std::optional<TensorView> as_matrices(const TensorView& images, int64_t groups) {
  const auto flat = images.reshaped({images.shape.without_last(1).product(), groups, images.shape[3] / groups});
  return flat ? std::optional(flat->permuted({1, 0, 2})) : std::nullopt;
}

// Whether the images are their own unfolding.
bool is_dense(const TensorView& images, const Windows& windows) {
  return windows.is_pointwise() && as_matrices(images, windows.groups);
}

// A stack of (groups, rows, columns), as the kernels address it.
Matrices matrices_of(const TensorView& stack, DType dtype) {
  Matrices matrices{
      stack.data, dtype, {}, stride_of(stack, -2), stack.shape[-1] > 1 ? stack.strides[-1] : size_of(dtype)};
  matrices.batch_strides[kGroupAxis] = stride_of(stack, -3);
  return matrices;
}

void unfold(OpContext& ctx, const UnfoldOp& op) {
  if (ctx.on_gpu())
    ctx.with_gpu(ctx.device(), [&] { cuda::conv::unfold(op, ctx.stream()); });
  else
    ctx.unlocked([&] { cpu::unfold(op); });
}

// Gives runs of rows of the unfolded input, as (groups, rows, columns). Each run overwrites the one before it.
class Unfolder {
 public:
  Unfolder(OpContext& ctx, const TensorView& images, const Windows& windows, int64_t most_rows)
      : ctx_(ctx), windows_(windows), is_dense_(is_dense(images, windows)) {
    const int64_t pitch = round_up(windows.columns(), ctx.on_gpu() ? kVectorBytes / windows.item_bytes : 1);
    memory_ = is_dense_ ? *as_matrices(images, windows.groups)
                        : ctx.scratch({windows.groups, std::min(most_rows, windows.pixels()), pitch}, *images.item);
  }

  TensorView rows(int64_t first, int64_t count) const {
    if (is_dense_) return memory_.sliced(1, first, first + count);
    const int64_t row_bytes = memory_.strides[1];
    unfold(ctx_, {windows_, first, count, memory_.data, row_bytes});
    return memory_.restrided({windows_.groups, count, windows_.columns()},
                             {count * row_bytes, row_bytes, windows_.item_bytes});
  }

 private:
  OpContext& ctx_;
  const Windows& windows_;
  const bool is_dense_;
  TensorView memory_;
};

// The pixels in each split of the weight's gradient. The splits together have enough tiles to fill a large GPU, and
// none is so long that the tensor core's truncation adds up. The GPU plays no part, so the bits do not depend on it.
int64_t pixels_per_split(int64_t pixels, int64_t weights) {
  constexpr int64_t kOutputsToFill = 1 << 22, kLeast = 512, kMost = 4096;
  return std::clamp(round_up(ceil_div(pixels, ceil_div(kOutputsToFill, weights)), kScaleBlockK), kLeast, kMost);
}

}  // namespace

// The cast runs in the order in which the elements lie, so it needs no copy of its own.
TensorView ConvProducts::in_compute_type(const TensorView& view) const {
  const TensorView fetched = ctx_.fetch(view);
  if (*view.item == item_type(compute_)) return fetched.is_aligned() ? fetched : ctx_.pack(fetched);
  Dims order, inverse = Dims::zeros(view.ndim());
  for (int axis = 0; axis < view.ndim(); ++axis) order.push_back(axis);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t axis) { return fetched.strides[axis]; });
  for (int axis = 0; axis < view.ndim(); ++axis) inverse[order[axis]] = axis;
  return convert(ctx_, fetched.permuted(order), compute_).permuted(inverse);
}

// That is the unfolding of a 1x1 filter, into longer rows.
TensorView ConvProducts::with_padded_channels(const TensorView& images) const {
  const int64_t channels = images.shape[3];
  if (!on_tensor_cores() || groups_ > 1 || channels % kChannelMultiple == 0) return images;
  const TensorView padded =
      ctx_.scratch(images.shape.without_last(1) + Dims{round_up(channels, kChannelMultiple)}, *images.item);
  const OpContext::ScratchScope scope(ctx_);
  const bool needs_transposing = channels > kChannelMultiple && !has_contiguous_channels(images);
  const int height = images.shape[1], width = images.shape[2];
  const Windows pixels =
      windows_of(needs_transposing ? ctx_.pack(images) : images, 1, {height, height, 1}, {width, width, 1});
  unfold(ctx_, {pixels, 0, pixels.pixels(), padded.data, padded.strides[2]});
  return padded;
}

TensorView ConvProducts::lay_out_images(const TensorView& images) const {
  const TensorView padded = with_padded_channels(in_compute_type(images));
  const bool is_loaded_by_vecs = ctx_.on_gpu() && padded.shape[3] / groups_ % kChannelMultiple == 0;
  return (is_loaded_by_vecs ? has_loadable_pixels : has_contiguous_channels)(padded) ? padded : ctx_.pack(padded);
}

TensorView ConvProducts::lay_out_filters(const TensorView& filters) const {
  TensorView laid = in_compute_type(filters);
  if (groups_ == 1) laid = with_padded_channels(laid.at(0));
  if (!laid.is_contiguous() || (ctx_.on_gpu() && !laid.starts_on(kVectorBytes))) laid = ctx_.pack(laid);
  const int64_t columns = laid.size() / (groups_ * filters.shape[1]);
  const TensorView matrices = *laid.reshaped({groups_, filters.shape[1], columns});
  // Padded channels can leave every second row in the middle of a sector, and each tile reads all the rows.
  const int64_t pitch = round_up(columns, kSectorBytes / laid.item_bytes());
  if (!ctx_.on_gpu() || laid.shape[-1] == filters.shape[-1] || pitch == columns) return matrices;
  const TensorView spaced = ctx_.scratch({groups_, filters.shape[1], pitch}, *laid.item).sliced(2, 0, columns);
  copy(ctx_, matrices, spaced);
  return spaced;
}

bool ConvProducts::has_implicit_gemm(const Windows& windows) const {
  return ctx_.on_gpu() && windows.channels % kChannelMultiple == 0;
}

// The CPU's panels stay in its last cache, and pay for waking the threads twice. A GPU's must give all its SMs work.
int64_t ConvProducts::panel_rows(const TensorView& images, const Windows& windows) const {
  constexpr int64_t kMiB = 1 << 20, kLeastRows = 64, kMostThreads = 8;
  if (is_dense(images, windows) && (ctx_.on_gpu() || is_half(compute_))) return windows.pixels();
  const int64_t row_bytes = groups_ * windows.columns() * windows.item_bytes;
  const int64_t threads = std::min<int64_t>(cpu::get_num_threads(), kMostThreads);
  const int64_t bytes = ctx_.on_gpu()
                            ? std::clamp<double>(double(windows.pixels()) * row_bytes / 8, 2 * kMiB, 64 * kMiB)
                            : threads * 4 * kMiB;
  const int64_t panels = ceil_div(windows.pixels(), std::max(bytes / row_bytes, kLeastRows));
  return round_up(ceil_div(windows.pixels(), panels), kLeastRows);
}

// out = a * b^T + bias, for stacks of matrices.
void ConvProducts::multiply(const TensorView& a, const TensorView& b, const std::optional<TensorView>& bias,
                            const TensorView& out) const {
  const auto squeezed = [](TensorView stack) {
    while (stack.ndim() > 2 && stack.shape[0] == 1) stack = stack.at(0);
    return stack;
  };
  GemmProblem problem{{"x", squeezed(a), a.dtype()}, {"weight", squeezed(b), b.dtype()}, compute_};
  if (bias) problem.bias = squeezed(*bias);
  problem.out = squeezed(out);
  if (is_tf32x3()) problem.accumulation = Accumulation::kPromoted, problem.promote_every = tf32x3::kPromoteEvery;
  if (on_tensor_cores())
    multiply_on_tensor_cores(ctx_, problem, options_.emulate ? std::optional(options_.emulate->gpu) : std::nullopt);
  else if (!multiply_packed(ctx_, problem))
    multiply_by_blas(ctx_, problem, *options_.blas);
}

// `b` is (groups, N, K), and `out` is (groups, M, N).
ConvOp ConvProducts::implicit_gemm(const Windows& windows, const TensorView& b, const std::optional<TensorView>& bias,
                                   const TensorView& out) const {
  const Matrices values = matrices_of(b, compute_);
  return {windows,
          {.a = {{nullptr, compute_, {}, 0, values.column_stride}, {}, 1},
           .b = {values, {}, 1},
           .out = matrices_of(out, out.dtype()),
           .bias = bias ? matrices_of(*bias, bias->dtype()) : Matrices{},
           .batch = {1, 1, groups_},
           .m = out.shape[-2],
           .n = out.shape[-1],
           .k = b.shape[-1],
           .accumulation = is_tf32x3() ? Accumulation::kPromoted : Accumulation::kChained,
           .promote_every = tf32x3::words_in(tf32x3::kPromoteEvery)}};
}

// The images as matrices that a GEMM's epilogue can write, if they are such.
std::optional<TensorView> ConvProducts::as_output(const TensorView& images) const {
  return images.device == ctx_.device() && has_contiguous_channels(images) ? as_matrices(images, groups_)
                                                                           : std::nullopt;
}

void ConvProducts::convolve_implicitly(TensorView images, WindowAxis y, WindowAxis x, TensorView filters,
                                       const std::optional<TensorView>& biases, const TensorView& out) const {
  if (is_tf32x3()) {
    const auto flat = images.reshaped({images.shape.without_last(1).product(), images.shape[3]});
    const TensorView terms = split_into_tf32(ctx_, flat.value_or(images));
    images = *terms.reshaped(images.shape.without_last(1) + Dims{terms.shape[-1]});
    filters = split_into_tf32(ctx_, filters);
  }
  const auto op_for = [&](const TensorView& target) {
    const Windows windows = windows_of(images, groups_, y, x);
    const int64_t n = filters.shape[1], step = target.strides[3];
    // Pixels that are not evenly spaced are only for TMA, which reads no row stride.
    const TensorView unspaced = target.restrided({groups_, windows.pixels(), n}, {n * step, 0, step});
    ConvOp op = implicit_gemm(windows, filters, biases, as_output(target).value_or(unspaced));
    op.out_strides = pixel_strides(target);
    return op;
  };
  const auto suits_tma = [&](const TensorView& target) {
    if constexpr (kHasCuda) return target.device != kCpu && cuda::conv::suits_tma(op_for(target), ctx_.device());
    return false;
  };
  const TensorView staged = ctx_.stage(out, as_output(out) || suits_tma(out));
  const bool by_tma = suits_tma(staged);
  if (!by_tma && compute_ == DType::kTf32)
    images = convert(ctx_, images, compute_), filters = convert(ctx_, filters, compute_);
  const ConvOp op = op_for(staged);
  ctx_.with_gpu(ctx_.device(),
                [&] { (by_tma ? cuda::conv::multiply_by_tma : cuda::conv::multiply_by_gather)(op, ctx_.stream()); });
  ctx_.deliver(staged, out);
}

void ConvProducts::convolve(const TensorView& images, WindowAxis y, WindowAxis x, const TensorView& filters,
                            const std::optional<TensorView>& bias, const TensorView& out) const {
  const OpContext::ScratchScope scope(ctx_);
  const Windows windows = windows_of(images, groups_, y, x);
  const auto biases = bias ? ctx_.dense(*bias).reshaped({groups_, 1, filters.shape[1]}) : std::nullopt;
  // TMA spares a dense product the copy into a phase of dx.
  const bool has_spaced_pixels = has_contiguous_channels(out) && !as_matrices(out, groups_);
  if (has_implicit_gemm(windows) && (!is_dense(images, windows) || has_spaced_pixels))
    return convolve_implicitly(images, y, x, filters, biases, out);

  const TensorView staged = ctx_.stage(out, as_output(out).has_value()), matrices = *as_output(staged);
  const int64_t step = panel_rows(images, windows);
  const Unfolder unfolder(ctx_, images, windows, step);
  for (int64_t first = 0; first < windows.pixels(); first += step) {
    const OpContext::ScratchScope panel_scope(ctx_);
    const int64_t rows = std::min(step, windows.pixels() - first);
    multiply(unfolder.rows(first, rows), filters, biases, matrices.sliced(1, first, first + rows));
  }
  ctx_.deliver(staged, out);
}

// `dy` is (groups, pixels, K), and `partials` is (splits, groups, columns, K).
void ConvProducts::multiply_splits(const TensorView& images, const Windows& windows, const TensorView& dy,
                                   int64_t split_rows, const TensorView& partials) const {
  const int64_t pixels = windows.pixels();
  if (has_implicit_gemm(windows) && is_half(compute_) && dy.shape[2] % kChannelMultiple == 0 &&
      !is_dense(images, windows) && pixels > 1) {
    ConvOp op = implicit_gemm(windows, dy.transposed(), std::nullopt, partials);
    op.product.k_per_split = split_rows;
    op.product.batch[kSplitAxis] = partials.shape[0];
    op.product.out.batch_strides[kSplitAxis] = partials.strides[0];
    return ctx_.with_gpu(ctx_.device(), [&] { cuda::conv::multiply_by_gather(op, ctx_.stream()); });
  }
  // A panel is a batch of whole splits, or else the last split, which may be short.
  const int64_t most_splits = std::max<int64_t>(panel_rows(images, windows) / split_rows, 1);
  const Unfolder unfolder(ctx_, images, windows, most_splits * split_rows);
  for (int64_t split = 0, count; split < partials.shape[0]; split += count) {
    const OpContext::ScratchScope scope(ctx_);
    const int64_t first = split * split_rows, rows = std::min(split_rows, pixels - first);
    count = std::min(most_splits, (pixels - first) / rows);
    const auto by_split = [&](const TensorView& stack) {
      return stack.reshaped({groups_, count, rows, stack.shape[2]})->permuted({1, 0, 3, 2});
    };
    multiply(by_split(unfolder.rows(first, count * rows)), by_split(dy.sliced(1, first, first + count * rows)),
             std::nullopt, partials.sliced(0, split, split + count));
  }
}

void ConvProducts::weight_gradient(const TensorView& images, WindowAxis y, WindowAxis x, const TensorView& dy,
                                   const TensorView& dweight) const {
  const OpContext::ScratchScope scope(ctx_);
  const Windows windows = windows_of(images, groups_, y, x);
  const auto flat = as_matrices(dy, groups_);
  const TensorView rows = flat ? *flat : *as_matrices(ctx_.pack(dy), groups_);
  const int64_t split_rows = pixels_per_split(windows.pixels(), dweight.size()), n = rows.shape[2];
  const TensorView partials =
      ctx_.scratch({ceil_div(windows.pixels(), split_rows), groups_, windows.columns(), n}, dweight.dtype());
  multiply_splits(images, windows, rows, split_rows, partials);

  const TensorView total =
      partials.shape[0] == 1
          ? partials.at(0)
          : sum(ctx_, partials, {.result = SumOp::kSum, .axes = Dims{0}, .method = SumOp::kPairwise}, {});
  TensorView filters = total.reshaped({groups_, y.taps, x.taps, windows.channels, n})->permuted({0, 4, 1, 2, 3});
  filters.shape = dweight.shape;  // That leaves the padding out.
  if (filters.device == dweight.device)
    copy(ctx_, filters, dweight);
  else
    ctx_.deliver(filters, dweight);
}

}  // namespace mixprec::ops
