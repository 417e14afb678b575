// Decodes the block and integer formats. numerics/quant_format.hpp has the arithmetic.
//
// Each thread takes a few vectors of 8 values. A vector lies within one row, and the threads of a warp take
// neighbouring vectors, so their stores are contiguous.
#include "cuda/common/convert.cuh"
#include "cuda/common/fast_divmod.cuh"
#include "cuda/cuda.hpp"
#include "cuda/runtime/launch.cuh"
#include "ops/params/block_quantize.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256, kVecs = 4, kCount = 8;

struct DequantizePlan {
  FastDivmod vecs_per_row, rows, block_rows, block_columns;
  int64_t vecs;
  float largest;
  bool vectorised;  // Whether every vector is whole and aligned.
};

// The value of code i of a vector.
template <CodeType kCode, class Codes>
__device__ __forceinline__ float code_value(const Codes& codes, int i) {
  constexpr int kBits = bits_of(kCode), kPerWord = 32 / kBits;
  const uint32_t word = codes.words[i / kPerWord];
  if constexpr (kCode == CodeType::kE4m3) {
    return codes[i];
  } else if constexpr (kCode == CodeType::kE2m1) {
    // The table has the second byte of each magnitude as an fp16, whose first byte is zero.
    const uint32_t selectors = word >> i / 4 * 16;
    const uint32_t magnitudes = __byte_perm(0x3E3C'3800, 0x4644'4240, selectors & 0x7777);
    const uint32_t signs = __byte_perm(0x8000, 0, selectors >> 3 & 0x1111);
    return Vec<DType::kE5m2, 4>{magnitudes | signs}[i % 4];
  } else {
    return decode_code<kCode, float>(word >> i % kPerWord * kBits & ((1 << kBits) - 1));
  }
}

// kUsual promises that every vector is whole and aligned, has one scale, and has a number that fits 31 bits.
template <DType kTarget, Scheme kScheme, bool kUsual>
__global__ void __launch_bounds__(kThreads)
    block_dequantize_kernel(const BlockDequantizeOp op, const DequantizePlan plan) {
  constexpr CodeType kCode = kCodeOf<kScheme>;
  constexpr int kScales = kUsual ? 1 : kCount, kBytes = kCount * bits_of(kCode) / 8, kOwnVecs = kUsual ? kVecs : 1;
  constexpr int kStored = 16 / size_of(kTarget);
  using Index = std::conditional_t<kUsual, int32_t, int64_t>;
  using Codes = Vec<DType::kE4m3, kBytes>;
  const CodedStack& stack = op.source;
  const bool vectorised = kUsual || plan.vectorised;

  Codes codes[kOwnVecs];
  int32_t stored[kOwnVecs][kScales];
  VecRange ranges[kOwnVecs];
#pragma unroll
  for (int v = 0; v < kOwnVecs; ++v) {
    const Index vec = (Index(blockIdx.x) * kOwnVecs + v) * kThreads + threadIdx.x;
    ranges[v] = {0, 0};
    if (vec >= Index(plan.vecs)) continue;
    Index line = vec;
    const Index column = plan.vecs_per_row.divmod(line) * kCount;
    Index batch = line;
    const Index down = plan.block_rows.quotient(plan.rows.divmod(batch));
    const int count = kUsual ? kCount : min<int64_t>(stack.columns - column, kCount);
    ranges[v] = {kUsual ? int64_t(vec) * kCount : line * stack.columns + column, count};
    codes[v] = vectorised ? Codes::load(stack.codes, int64_t(vec) * kBytes)
                          : Codes::load_partial(stack.codes, line * stack.row_bytes + column / kCount * kBytes,
                                                (count * bits_of(kCode) + 7) / 8);
#pragma unroll
    for (int i = 0; i < kScales; ++i)
      stored[v][i] = *reinterpret_cast<const Unit<size_of(kScaleOf<kScheme>)>*>(
          stack.scale(batch, down, plan.block_columns.quotient(Index(column + min(i, count - 1)))));
  }

  const float tensor_scale = kHasTensorScale<kScheme> ? *stack.tensor_scale : 1.0f;
#pragma unroll
  for (int v = 0; v < kOwnVecs; ++v) {
    if (ranges[v].count == 0) return;
    float scales[kScales];
    bool in_range = true;
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      scales[i] = decode_scale<kScaleOf<kScheme>, float>(stored[v][i]);
      in_range &= stays_in_range<kScheme>(scales[i], tensor_scale, plan.largest);
    }
    float values[kCount / kStored][kStored];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i / kStored][i % kStored] =
          plain_value<kScheme>(code_value<kCode>(codes[v], i), scales[i % kScales], tensor_scale);
    if (__builtin_expect(!in_range, false)) {
      mark_unusual();
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i / kStored][i % kStored] =
            narrowed_value<kScheme>(code_value<kCode>(codes[v], i), scales[i % kScales], tensor_scale, plan.largest);
    }
#pragma unroll
    for (int i = 0; i < kCount; i += kStored)
      store_vec(convert<kTarget, true>(values[i / kStored], {}), op.target.data, vectorised,
                {ranges[v].first + i, ranges[v].count - i});
  }
}

}  // namespace

void block_dequantize(const BlockDequantizeOp& op, Stream stream) {
  const CodedStack& stack = op.source;
  const int64_t vecs_per_row = ceil_div(stack.columns, kCount), vecs = stack.batches * stack.rows * vecs_per_row;
  const bool vectorised =
      stack.columns % kCount == 0 && is_aligned(stack.codes, kCount) && is_aligned(op.target.data, 16);
  const bool is_usual = vectorised && stack.block_columns % kCount == 0 && max(vecs, stack.columns) <= INT32_MAX / 2;
  const DequantizePlan plan{vecs_per_row,        stack.rows, stack.block_rows,
                            stack.block_columns, vecs,       format_of(op.target.type).max(),
                            vectorised};
  WideTypes::visit(dequantized_storage(op.target.type), [&]<DType kTarget>() {
    visit_scheme<kFirstBlockScheme>(op.scheme, [&]<Scheme kScheme>() {
      launch(
          is_usual ? block_dequantize_kernel<kTarget, kScheme, true> : block_dequantize_kernel<kTarget, kScheme, false>,
          {ceil_div(vecs, kThreads * (is_usual ? kVecs : 1)), kThreads}, stream, op, plan);
    });
  });
}

}  // namespace mixprec::cuda
