// The checks of a product, its types, and the choice of back end.
#include "ops/matmul/matmul.hpp"

#include "numerics/tf32x3.hpp"
#include "ops/matmul/problem.hpp"

namespace mixprec::ops {
namespace {

TensorView with_row_axis(const TensorView& view) {
  return view.restrided(view.shape.without_last(1) + Dims{1, view.shape[-1]},
                        view.strides.without_last(1) + Dims{0, view.strides[-1]});
}

GemmOperand operand_of(const OpContext& ctx, const char* name, const MatmulInput& input, bool is_b,
                       bool cuts_k = false) {
  const auto& [data, scales, block, encoding, grouping] = input;
  if (scales) check_unchanged(ctx, name, {data, *scales, block, encoding});
  if (grouping && !cuts_k)
    ctx.fail<TypeError>(name, " is a GroupedQuantized, whose groups cut the summed axis; pass it to grouped_matmul ",
                        "with another matrix, or dequantize it");
  const DType dtype = encoding.format ? DType::kE4m3 : ctx.dtype_of(name, data);
  if (data.ndim() == 0) ctx.fail(name, " has no axes; pass a vector or a matrix");
  GemmOperand operand{name, data, dtype, scales, block, encoding.format, encoding.packing, encoding.tensor_scale};
  if (scales && !operand.format)
    operand.format = &kQuantFormats[int(dtype == DType::kE4m3 ? Scheme::kE4m3 : Scheme::kE5m2)];
  if (data.ndim() > 1) return is_b ? operand.transposed() : operand;
  operand.data = with_row_axis(data);
  if (block) operand.scales = with_row_axis(*scales);
  return operand;
}

void check_k(const OpContext& ctx, const Dims& a, const Dims& b) {
  if (a[-1] != b[b.size() > 1 ? -2 : 0])
    ctx.fail("a has shape ", a, " and b has shape ", b, "; b needs ", a[-1],
             " rows, so pass a weight of shape (outputs, inputs) as ", b.size() > 2 ? "w.mT" : "w.T");
}

Dims broadcast_batch(const OpContext& ctx, const Dims& a, const Dims& b) {
  Dims batch = (a.size() > b.size() ? a : b).without_last(2);
  for (int from_end = 1; from_end <= std::min(a.size(), b.size()) - 2; ++from_end) {
    const int64_t left = a[-2 - from_end], right = b[-2 - from_end];
    if (left != right && left != 1 && right != 1)
      ctx.fail("a has shape ", a, " and b has shape ", b, "; make each leading axis equal in both, or 1 in one");
    batch[-from_end] = left == 1 ? right : left;
  }
  return batch;
}

// `groups` is set for a grouped product, which also takes a bias for each group.
std::optional<TensorView> bias_of(const OpContext& ctx, const std::optional<TensorView>& bias, int64_t n,
                                  std::optional<int64_t> groups) {
  if (!bias) return bias;
  if (bias->shape != Dims{n} && !(groups && bias->shape == Dims{*groups, n}))
    ctx.fail("bias has shape ", bias->shape, "; pass one for each column, in shape ", Dims{n},
             groups ? concat(" or ", Dims{*groups, n}) : "");
  ctx.dtype_of("bias", *bias);
  return with_row_axis(*bias);
}

bool is_plain_fp8(const GemmOperand& operand) {
  return is_fp8(operand.dtype) && (!operand.format || operand.format->is_plain_fp8());
}

// Whether fp8 tensor cores take it as it is.
bool suits_fp8_mma(const GemmOperand& operand) {
  return is_plain_fp8(operand) && (!operand.scales_vary_along_k() || operand.block->columns == kScaleBlockK);
}

// The type that both operands take before they are multiplied, or nothing if they stay fp8.
std::optional<DType> compute_type(const OpContext& ctx, const GemmOperand& a, const GemmOperand& b,
                                  std::optional<DType> asked, bool on_tensor_cores, bool stays_fp8) {
  if (asked) {
    if (a.scales && b.scales && suits_fp8_mma(a) && suits_fp8_mma(b))
      ctx.fail("compute rounds plain operands, but a and b are both Quantized; leave it out");
    return asked;
  }
  for (const DType wide : {DType::kFp64, DType::kFp32})
    if (a.dtype == wide || b.dtype == wide) {
      if (on_tensor_cores && wide == DType::kFp64)
        ctx.fail<TypeError>(
            a.dtype == wide ? "a" : "b", " is ", item_type(wide),
            ", which tensor cores must round; allow that with compute='fp32', 'tf32', 'bf16' or 'fp16'");
      return wide;
    }
  if (is_half(a.dtype) && is_half(b.dtype) && a.dtype != b.dtype)
    ctx.fail<TypeError>("a is ", name_of(a.dtype), " and b is ", name_of(b.dtype),
                        "; pass compute='bf16', 'fp16', 'tf32' or 'fp32'");
  if (stays_fp8) return std::nullopt;
  if (is_fp8(a.dtype) && is_fp8(b.dtype)) return DType::kBf16;
  return is_fp8(a.dtype) ? b.dtype : a.dtype;
}

// The narrowest type that holds both operands' as they were passed, and bf16 if both are fp8.
DType natural_output_type(DType a, DType b, bool are_rounded) {
  if (a == DType::kFp64 || b == DType::kFp64) return are_rounded ? DType::kFp32 : DType::kFp64;
  if (is_fp8(a)) return is_fp8(b) ? DType::kBf16 : b;
  return is_fp8(b) || a == b ? a : DType::kFp32;
}

// For fp8 by fp8 on tensor cores.
void choose_promotion(const OpContext& ctx, GemmProblem& problem, const MatmulOptions& options) {
  const auto& [kind, asked, repr] = options.promote_every;
  const int64_t step = options.emulate ? 32 : kScaleBlockK, every = kind == PromoteEvery::kAuto ? kScaleBlockK : asked;
  if (kind != PromoteEvery::kNever && (every <= 0 || every % step)) {
    const std::string message = concat("promote_every is ", repr, "; pass 'auto', None or a multiple of ", step);
    if (kind == PromoteEvery::kOtherType) ctx.fail<TypeError>(message);
    ctx.fail(message);
  }
  const bool a_varies = problem.a.scales_vary_along_k(), b_varies = problem.b.scales_vary_along_k();
  if ((a_varies || b_varies) && every != kScaleBlockK)
    ctx.fail("promote_every is ", repr, ", but scales that change along K are applied every ", kScaleBlockK,
             " products; leave it out, or quantize with block=None");
  problem.promote_every = every;
  problem.accumulation = a_varies || b_varies ? Accumulation::kBlockScaled
                         : every              ? Accumulation::kPromoted
                                              : Accumulation::kChained;
}

// `stack` is the result's shape as a stack of matrices, and `shape` is the one that the caller gets. `k_ends` goes
// with problem.k_groups.
TensorView check_and_multiply(OpContext& ctx, GemmProblem& problem, const Dims& stack, const Dims& shape,
                              const MatmulOptions& options, const Out& out, const TensorView* k_ends = nullptr) {
  GemmOperand &a = problem.a, &b = problem.b;
  const int64_t k = a.k();
  if (options.emulate && ctx.on_gpu())
    ctx.fail("emulate=", options.emulate->repr, " runs on the CPU; leave it out, or pass host arrays and no device");
  const bool on_tensor_cores = options.emulate || ctx.on_gpu();

  const auto is_taken = on_tensor_cores ? suits_fp8_mma : is_plain_fp8;
  const bool stays_fp8 = is_taken(a) && is_taken(b);
  const auto rounding_type = options.compute || stays_fp8 ? options.compute : options.autocast;
  const auto compute = problem.compute = compute_type(ctx, a, b, rounding_type, on_tensor_cores, stays_fp8);
  const bool is_tf32x3 = on_tensor_cores && compute == DType::kFp32;
  if (options.emulate && options.emulate->gpu == cpu::Gpu::kV100 && compute && compute != DType::kFp16)
    ctx.fail("emulate is 'v100', which has no ", is_tf32x3 ? "tf32 for float32 products" : name_of(*compute),
             "; pass compute='fp16' or a later GPU");
  if (is_tf32x3) problem.accumulation = Accumulation::kPromoted, problem.promote_every = tf32x3::kPromoteEvery;

  problem.k_per_split = k_per_split(k, options.split_k);
  if (!compute && on_tensor_cores)
    choose_promotion(ctx, problem, options);
  else if (options.promote_every.kind != PromoteEvery::kAuto)
    ctx.fail("promote_every is ", options.promote_every.repr, ", but ",
             compute ? "it applies only to fp8 by fp8 with scales that tensor cores take"
                     : "BLAS has no such step without emulate='h100'",
             "; leave it out");

  problem.accumulate = options.accumulate;
  if (options.accumulate && !out) ctx.fail("accumulate is True but there is no out; pass the array to add to as out");
  const auto is_allowed = [&](DType dtype) {
    return WideTypes::contains(dtype) || (dtype == DType::kFp64 && compute == dtype);
  };
  const auto checked_type = [&](const char* name, const TensorView& view) {
    if (!is_allowed(ctx.dtype_of(name, view)))
      ctx.fail<TypeError>(name, " has dtype ", *view.item, "; pass an array of float32, bfloat16 or float16");
    return view.dtype();
  };
  if (problem.bias) checked_type("bias", *problem.bias);
  const int64_t longest = ctx.on_gpu() ? std::max({stack[-2], stack[-1], k}) : 0;
  if (on_tensor_cores && std::max(stack.without_last(2).product(), longest) > kMostGemmLength)
    ctx.fail("an axis of a or b has about 2^31 elements or more; split the product");
  const int64_t padded_k = problem.k_groups ? KGroups::padded_length(problem.k_groups->count, k) : k;
  if (is_tf32x3 && ctx.on_gpu() && tf32x3::words_in(padded_k) > kMostGemmLength)
    ctx.fail("a and b sum about 2^30 float32 values or more; split the product");
  if (options.out_dtype && !is_allowed(*options.out_dtype))
    ctx.fail("out_dtype is '", name_of(*options.out_dtype), "'; pass 'fp32', 'bf16' or 'fp16', or the dtype");
  const DType out_type =
      options.out_dtype ? *options.out_dtype
      : out             ? checked_type("out", *out)
                        : options.autocast.value_or(natural_output_type(a.dtype, b.dtype, rounding_type.has_value()));
  TensorView target = ctx.output(out, shape, out_type);
  if (target.size() == 0) return target;

  problem.out = *target.reshaped(stack);  // That only adds axes of length 1.
  if (problem.ends && problem.ends->size() == 0) problem.ends = problem.bias = std::nullopt;
  if (b.data.size() == 0 || (problem.k_groups && problem.k_groups->length == 0)) problem.sum_nothing(ctx);
  a.fetch(ctx);
  b.fetch(ctx);
  if (problem.bias) problem.bias = ctx.fetch(*problem.bias);
  if (problem.ends) problem.ends = ctx.dense(*problem.ends);
  const auto multiply = [&](GemmProblem& part) {
    if (on_tensor_cores)
      multiply_on_tensor_cores(ctx, part, options.emulate ? std::optional(options.emulate->gpu) : std::nullopt);
    else if (!multiply_packed(ctx, part))
      multiply_by_blas(ctx, part, *options.blas);
  };
  if (problem.k_groups) {
    problem.k_groups->ends = ctx.dense(*k_ends).data;
    multiply_k_groups(ctx, problem, multiply);
  } else {
    multiply(problem);
  }
  return target;
}

// As far as that needs no wait for a GPU.
void check_same_offsets(const OpContext& ctx, const char* name, const TensorView& own, const TensorView& offsets) {
  const auto at = [](const TensorView& ends, int64_t i) {
    return read_integer(ends.data + i * ends.strides[0], *ends.item);
  };
  bool are_same = own.shape == offsets.shape;
  if (own.device == kCpu && offsets.device == kCpu)
    for (int64_t i = 0; are_same && i < own.size(); ++i) are_same = at(own, i) == at(offsets, i);
  if (!are_same) ctx.fail(name, " was quantized with other offsets; pass the same to both calls");
}

GemmOperand k_grouped_operand(const OpContext& ctx, const char* name, const MatmulInput& input, bool is_b,
                              const TensorView& offsets) {
  GemmOperand operand = operand_of(ctx, name, input, is_b, true);
  if (const auto& grouping = input.grouping) {
    check_grouping(ctx, name, {input.data, *input.scales, input.block, input.encoding}, *grouping);
    if (grouping->axis() != (is_b ? -2 : -1))
      ctx.fail("the groups of ", name, " do not cut the summed axis; pass ", name, ".T");
    check_same_offsets(ctx, name, grouping->offsets, offsets);
    operand.is_padded = true;
    operand.has_one_scale_per_group = grouping->has_one_scale_per_group();
  }
  return operand;
}

TensorView k_grouped_matmul(OpContext& ctx, const MatmulInput& a, const MatmulInput& b, const TensorView& offsets,
                            const MatmulOptions& options, const Out& out) {
  const Dims a_shape = a.shape(), b_shape = b.shape();
  if (a_shape[1] != b_shape[0])
    ctx.fail("a has shape ", a_shape, " and b has shape ", b_shape,
             "; pass (P, M) and (M, N), or (M, K) and (G, K, N)");
  check_k_offsets(ctx, offsets, a_shape[1]);
  if (options.split_k > 1)
    ctx.fail("split_k is ", options.split_k, ", but offsets already cuts the summed axis; leave it out");
  GemmProblem problem{k_grouped_operand(ctx, "a", a, false, offsets), k_grouped_operand(ctx, "b", b, true, offsets)};
  if (suits_fp8_mma(problem.a) && suits_fp8_mma(problem.b))
    for (const GemmOperand* operand : {&problem.a, &problem.b})
      if (operand->scales_vary_along_k() && !operand->is_padded)
        ctx.fail("the blocks of ", operand->name, " run along the summed axis and do not restart at each offset; make ",
                 "it with quantize_with_transpose(offsets=)");
  problem.k_groups = KGroups{groups_of(offsets), int(a_shape[1])};
  const Dims shape{offsets.size(), a_shape[0], b_shape[1]};
  return check_and_multiply(ctx, problem, shape, shape, options, out, &offsets);
}

}  // namespace

int64_t k_per_split(int64_t k, int64_t split_k) {
  const int64_t length = kScaleBlockK * ceil_div(k, kScaleBlockK * split_k);
  return length < k ? length : 0;
}

TensorView matmul(OpContext& ctx, const MatmulInput& a, const MatmulInput& b, const std::optional<TensorView>& bias,
                  const MatmulOptions& options, const Out& out) {
  GemmProblem problem{operand_of(ctx, "a", a, false), operand_of(ctx, "b", b, true)};
  check_k(ctx, a.shape(), b.shape());
  const int64_t m = problem.a.rows(), n = problem.b.rows();
  const Dims batch = broadcast_batch(ctx, a.shape(), b.shape());
  Dims shape = batch;  // An operand that is a vector gives the result no axis.
  if (a.data.ndim() > 1) shape.push_back(m);
  if (b.data.ndim() > 1) shape.push_back(n);
  problem.bias = bias_of(ctx, bias, n, std::nullopt);
  return check_and_multiply(ctx, problem, batch + Dims{m, n}, shape, options, out);
}

TensorView grouped_matmul(OpContext& ctx, const MatmulInput& a, const MatmulInput& b, const TensorView& offsets,
                          const std::optional<TensorView>& bias, const MatmulOptions& options, const Out& out) {
  if (a.data.ndim() == 2 && b.data.ndim() == 2) {
    if (bias) ctx.fail("bias is given, but b is one matrix, so the groups cut the summed axis; add it to the result");
    return k_grouped_matmul(ctx, a, b, offsets, options, out);
  }
  GemmProblem problem{operand_of(ctx, "a", a, false), operand_of(ctx, "b", b, true)};
  const Dims a_shape = a.shape(), b_shape = b.shape();
  if (a_shape.size() != 2 || b_shape.size() != 3)
    ctx.fail("a has shape ", a_shape, " and b has shape ", b_shape,
             "; pass (M, K) and (G, K, N), or (P, M) and (M, N)");
  check_k(ctx, a_shape, b_shape);
  const int64_t groups = b_shape[0], m = a_shape[0], n = b_shape[2];
  if (offsets.shape != Dims{groups})
    ctx.fail("offsets has shape ", offsets.shape, " but b has ", groups,
             " matrices; pass each group's end row, with no leading 0");
  check_offsets(ctx, offsets, m);
  problem.ends = offsets;
  problem.bias = bias_of(ctx, bias, n, groups);
  return check_and_multiply(ctx, problem, {m, n}, {m, n}, options, out);
}

}  // namespace mixprec::ops
