#include "ops/matmul/tf32_split.hpp"

#include "cuda/gemm/tf32_split.hpp"
#include "numerics/tf32x3.hpp"
#include "ops/matmul/problem.hpp"

namespace mixprec::ops {

TensorView split_into_tf32(OpContext& ctx, const TensorView& stack) {
  constexpr int64_t kCacheLineWords = 32;
  const int64_t rows = stack.shape[-2], k = stack.shape[-1], words = tf32x3::words_in(k);
  const int64_t pitch = words > kCacheLineWords ? round_up(words, kCacheLineWords) : words;
  TensorView split = once_per_matrix(stack, [&](const TensorView& distinct) {
    const TensorView terms = ctx.scratch(distinct.shape.without_last(1) + Dims{pitch}, DType::kFp32);
    const OpContext::ScratchScope scope(ctx);
    const Dims shape{distinct.shape.without_last(2).product(), rows, k};
    std::optional<TensorView> flat = distinct.reshaped(shape);
    if (!flat || !flat->is_aligned()) flat = ctx.pack(distinct).reshaped(shape);
    const Dims& strides = flat->strides;
    const cuda::Tf32SplitOp op{
        flat->data, shape[0], rows, k, strides[0], strides[1], strides[2], terms.data, pitch * terms.item_bytes()};
    ctx.with_gpu(ctx.device(), [&] { cuda::split_into_tf32(op, ctx.stream()); });
    return terms;
  });
  split.shape[-1] = words;
  return split;
}

}  // namespace mixprec::ops
