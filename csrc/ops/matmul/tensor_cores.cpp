// Lays a product out as the GEMM kernels and the emulator address it: rows on 16 bytes, and three batch axes at most.
#include <array>

#include "cpu/cpu.hpp"
#include "cuda/arch.hpp"
#include "cuda/cuda.hpp"
#include "ops/matmul/problem.hpp"
#include "ops/matmul/quantized_weights.hpp"
#include "ops/matmul/tf32_split.hpp"
#include "ops/memory.hpp"

namespace mixprec::ops {
namespace {

thread_local int forced_capability = 0;

int capability_of([[maybe_unused]] int device) {
  if constexpr (kHasCuda)
    if (!forced_capability) return cuda::device_info(device).capability;
  return forced_capability;
}

// Whether a kernel can load the rows as they lie.
bool has_loadable_rows(const TensorView& stack) {
  const int64_t rows = stack.shape[-2], columns = stack.shape[-1];
  if (columns > 1 && stack.strides[-1] != stack.item_bytes()) return false;
  if (stack.device == kCpu) return true;
  for (int axis = 0; axis < stack.ndim() - 1; ++axis)
    if (stack.shape[axis] > 1 && (stack.strides[axis] < 0 || stack.strides[axis] % kVectorBytes)) return false;
  return stack.starts_on(kVectorBytes) && (rows == 1 || stack.strides[-2] >= columns * stack.item_bytes());
}

TensorView with_loadable_rows(OpContext& ctx, TensorView stack) {
  constexpr int64_t kCacheLineBytes = 128;
  if (has_loadable_rows(stack)) {
    stack.strides[-1] = stack.item_bytes();
    return stack;
  }
  const int64_t row_bytes = stack.shape[-1] * stack.item_bytes();
  const int64_t pitch_bytes = round_up(row_bytes, row_bytes > kCacheLineBytes ? kCacheLineBytes : kVectorBytes);
  return once_per_matrix(stack, [&](const TensorView& source) {
    TensorView padded = ctx.scratch(source.shape.without_last(1) + Dims{pitch_bytes / stack.item_bytes()}, *stack.item);
    padded.shape = source.shape;
    copy(ctx, source, padded);
    return padded;
  });
}

// Gives an operand the type and the layout that the kernels load. `arch` is null under emulation.
void lay_out(OpContext& ctx, GemmOperand& operand, const GemmProblem& problem, const cuda::ArchSpec* arch) {
  if (problem.compute == DType::kTf32 && operand.dtype == DType::kFp32 && arch && arch->has_tma)
    operand.dtype = DType::kTf32;  // TMA rounds it on the way in.
  else if (problem.compute)
    operand.decode(ctx, *problem.compute);
  else if (arch && !arch->has_fp8_mma)
    operand.recode(ctx, DType::kFp16);
  if (operand.scales && !operand.scales->is_aligned()) operand.scales = ctx.pack(*operand.scales);
  if (arch && problem.compute == DType::kFp32) operand.data = split_into_tf32(ctx, operand.data);

  // The GPU kernels also load 16-bit operands by columns, but not a grouped A, whose groups start anywhere in a column.
  TensorView& data = operand.data;
  const bool may_load_columns = arch && is_half(operand.dtype) && problem.accumulation == Accumulation::kChained &&
                                (!problem.ends || &operand == &problem.b);
  const bool lies_by_columns =
      !has_loadable_rows(data) && data.strides[-2] == data.item_bytes() && std::min(data.shape[-2], data.shape[-1]) > 1;
  const bool by_columns = problem.k_groups ? !problem.k_groups->is_padded : may_load_columns && lies_by_columns;
  data = by_columns ? with_loadable_rows(ctx, data.transposed()).transposed() : with_loadable_rows(ctx, data);
}

// Turns a stack by one matrix into a single tall product, if strides allow and no scale block straddles two matrices.
void merge_stack_into_rows(GemmProblem& problem, std::optional<TensorView>& c) {
  GemmOperand& a = problem.a;
  const int64_t block_rows = a.block ? a.block->rows : 1;
  if (block_rows == BlockShape::kWholeAxis || a.data.shape[-2] % block_rows) return;
  if (problem.out.shape.without_last(1).product() > kMostGemmLength) return;
  const auto tall = [](const TensorView& stack) {
    return stack.reshaped({stack.shape.without_last(1).product(), stack.shape[-1]});
  };
  const auto data = tall(a.data), out = tall(problem.out);
  const auto scales = a.block ? tall(*a.scales) : a.scales, tall_c = c ? tall(*c) : c;
  if (!data || !out || (a.scales && !scales) || (c && !tall_c)) return;
  if (!has_loadable_rows(*data) || (c && !has_loadable_rows(*tall_c))) return;
  a.data = *data, a.scales = scales, problem.out = *out, c = tall_c;
}

// A single row gets a stride of 0, which serves for any row, and a single column gets its item's size.
Matrices matrices_of(const TensorView& stack, DType dtype) {
  return {stack.data,
          dtype,
          {},
          stack.shape[-2] > 1 ? stack.strides[-2] : 0,
          stack.shape[-1] > 1 ? stack.strides[-1] : stack.item_bytes()};
}

Operand operand_of(const GemmOperand& from) {
  const int64_t rows = from.data.shape[-2];
  Operand operand{matrices_of(from.data, from.dtype), {}, rows};
  if (from.scales) operand.scales = {from.scales->data, DType::kFp32};
  if (from.block) {
    operand.scales.row_stride = from.scales->strides[-2];
    operand.scales.column_stride = from.scales->shape[-1] > 1 ? from.scales->strides[-1] : 0;
    if (from.block->rows != BlockShape::kWholeAxis) operand.rows_per_scale = std::min(from.block->rows, rows);
  }
  if (from.has_one_scale_per_group) std::swap(operand.scales.batch_strides[kPlaceAxis], operand.scales.column_stride);
  return operand;
}

// Each array of a product, beside its place in the kernel's arguments. A view is null where there is no such array.
constexpr int kArrays = 7;
using Arrays = std::array<std::pair<const TensorView*, Matrices*>, kArrays>;

struct BatchAxis {
  int64_t length;
  std::array<int64_t, kArrays> strides;
};

// The batch axes that are left once neighbours which step evenly in every array are merged, shortest first.
std::vector<BatchAxis> merged_batch_axes(const Dims& batch, const Arrays& arrays) {
  std::vector<BatchAxis> axes;
  for (int axis = 0; axis < batch.size(); ++axis) {
    if (batch[axis] == 1) continue;
    BatchAxis next{batch[axis]};
    bool merges = !axes.empty();
    for (int i = 0; i < kArrays; ++i) {
      if (const TensorView* view = arrays[i].first) next.strides[i] = batch_strides(*view, batch.size())[axis];
      merges = merges && axes.back().strides[i] == next.length * next.strides[i];
    }
    if (merges)
      axes.back() = {axes.back().length * next.length, next.strides};
    else
      axes.push_back(next);
  }
  std::ranges::stable_sort(axes, {}, &BatchAxis::length);
  return axes;
}

// Calls launch(op) once, unless more batch axes are left than a kernel has. The shortest are then looped over.
template <class Launch>
void for_each_launch(OpContext& ctx, const GemmProblem& problem, const std::optional<TensorView>& c, Launch launch) {
  const auto& [a, b, compute, accumulation, promote_every, k_per_split, bias, accumulate, ends, out, k_groups] =
      problem;
  const int words = compute == DType::kFp32 && ctx.on_gpu() ? 2 : 1;  // For each value of K.
  MatmulOp op{.a = operand_of(a),
              .b = operand_of(b),
              .out = matrices_of(out, out.dtype()),
              .bias = bias ? matrices_of(*bias, bias->dtype()) : Matrices{},
              .c = c ? matrices_of(*c, out.dtype()) : Matrices{},
              .batch = {1, 1, 1},
              .m = out.shape[-2],
              .n = out.shape[-1],
              .k = a.data.shape[-1],
              .accumulation = accumulation,
              .promote_every = words * promote_every,
              .groups = ends ? groups_of(*ends) : Groups{},
              .k_per_split = words * k_per_split,
              .k_groups = k_groups.value_or(KGroups{})};
  const auto or_null = [](const std::optional<TensorView>& view) { return view ? &*view : nullptr; };
  const Arrays arrays{{{&a.data, &op.a.values},
                       {or_null(a.scales), &op.a.scales},
                       {&b.data, &op.b.values},
                       {or_null(b.scales), &op.b.scales},
                       {&out, &op.out},
                       {or_null(bias), &op.bias},
                       {or_null(c), &op.c}}};
  if (ends)
    for (const auto& [view, matrices] : arrays)
      if (view) matrices->batch_strides[kGroupAxis] = batch_strides(*view, 1)[0];

  std::vector<BatchAxis> looped = merged_batch_axes(out.shape.without_last(2), arrays);
  for (int axis = kBatchAxes - 1; axis >= (k_per_split ? kSplitAxis + 1 : 0) && !looped.empty(); --axis) {
    op.batch[axis] = looped.back().length;
    for (int i = 0; i < kArrays; ++i) arrays[i].second->batch_strides[axis] = looped.back().strides[i];
    looped.pop_back();
  }
  if (k_per_split && ctx.on_gpu()) {
    const int64_t pitch = round_up(op.n, kVectorBytes / sizeof(float));
    const TensorView partials =
        ctx.scratch({ceil_div(op.k, op.k_per_split), op.batch[1], op.batch[2], op.m, pitch}, DType::kFp32);
    op.partials = {partials.data, DType::kFp32, {}, partials.strides[-2], partials.strides[-1]};
    std::ranges::copy(batch_strides(partials, kBatchAxes), op.partials.batch_strides);
  }

  int64_t launches = 1;
  for (const BatchAxis& axis : looped) launches *= axis.length;
  for (int64_t index = 0; index < launches; ++index) {
    for (int i = 0; i < kArrays; ++i) {
      const auto& [view, matrices] = arrays[i];
      if (!view) continue;
      matrices->data = view->data;
      for (int64_t rest = index; const BatchAxis& axis : looped) {
        matrices->data += rest % axis.length * axis.strides[i];
        rest /= axis.length;
      }
    }
    launch(op);
  }
}

// Both operands are laid out. With `weights`, B is still codes, and the widening kernels multiply.
void multiply(OpContext& ctx, GemmProblem& problem, std::optional<cpu::Gpu> model, int capability,
              const cuda::gemm::widening::Weights* weights = nullptr) {
  if (problem.bias && !problem.bias->is_aligned()) problem.bias = ctx.pack(*problem.bias);

  // Stores along columns would be scattered: multiply the transposes instead or, failing that, transpose afterwards.
  // A swap of float32 operands would change the order of their cross products.
  const bool is_fp32 = problem.compute == DType::kFp32;
  TensorView target = problem.out;
  bool by_columns = std::min(target.shape[-2], target.shape[-1]) > 1 && target.strides[-2] == target.item_bytes();
  if (by_columns && !problem.bias && !problem.ends && !weights && !is_fp32) {
    std::swap(problem.a, problem.b);
    target = target.transposed();
    by_columns = false;
  }
  const bool may_be_interrupted = problem.accumulate && model;  // Ctrl-C must not leave the sum in a part of `out`.
  const TensorView staged = ctx.stage(target, target.is_aligned() && !by_columns && !may_be_interrupted);
  std::optional<TensorView> c;
  if (problem.accumulate) c = with_loadable_rows(ctx, ctx.fetch(target));
  problem.out = staged;
  if (staged.ndim() > 2 && problem.b.data.ndim() == 2 && !problem.k_groups) merge_stack_into_rows(problem, c);

  for_each_launch(ctx, problem, c, [&](const MatmulOp& op) {
    if (model)
      ctx.unlocked(
          [&] { cpu::matmul(op, cpu::tensor_core_of(*model, is_fp32 ? DType::kTf32 : op.a.values.type), nullptr); });
    else if (weights)
      ctx.with_gpu(ctx.device(), [&] { cuda::gemm::widening::matmul(op, *weights, capability, ctx.stream()); });
    else
      ctx.with_gpu(ctx.device(), [&] {
        cuda::matmul(op, capability, ctx.stream(), [&](int64_t bytes) { return ctx.workspace_while_unlocked(bytes); });
      });
  });
  ctx.deliver(staged, target);
}

// A 16-bit or float32 product on a GPU, whose B is codes.
void multiply_by_codes(OpContext& ctx, GemmProblem& problem, int capability) {
  const cuda::ArchSpec* const arch = &cuda::arch_of(capability);
  GemmOperand &a = problem.a, &b = problem.b;
  lay_out(ctx, a, problem, arch);
  if (const auto weights =
          must_widen(problem, b) && has_loadable_rows(b.data) ? widening_weights(problem) : std::nullopt) {
    a.data = with_loadable_rows(ctx, a.data), b.data = with_loadable_rows(ctx, b.data);
    if (b.scales && !b.scales->is_aligned()) b.scales = ctx.pack(*b.scales);
    return multiply(ctx, problem, std::nullopt, capability, &*weights);
  }
  for_each_panel(ctx, problem, [&](GemmProblem& panel) {
    lay_out(ctx, panel.b, panel, arch);
    multiply(ctx, panel, std::nullopt, capability);
  });
}

}  // namespace

void force_capability(int capability) { forced_capability = capability; }

void multiply_on_tensor_cores(OpContext& ctx, GemmProblem& problem, std::optional<cpu::Gpu> model) {
  const int capability = model ? 0 : capability_of(ctx.device());
  if (!model && must_widen(problem, problem.a) && !must_widen(problem, problem.b) && !problem.bias && !problem.ends) {
    std::swap(problem.a, problem.b);
    problem.out = problem.out.transposed();
  }
  const bool splits_codes = problem.compute == DType::kFp32 && is_fp8(problem.b.dtype);
  if (!model && (splits_codes || must_widen(problem, problem.b))) return multiply_by_codes(ctx, problem, capability);
  for (GemmOperand* operand : {&problem.a, &problem.b})
    lay_out(ctx, *operand, problem, model ? nullptr : &cuda::arch_of(capability));
  multiply(ctx, problem, model, capability);
}

}  // namespace mixprec::ops
