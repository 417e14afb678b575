#include "ops/hadamard.hpp"

#include "cuda/quantize/hadamard.hpp"
#include "ops/cast.hpp"

namespace mixprec::ops {
namespace {

// A task fills whole cache lines of the target, and reads whole ones of the source.
constexpr int64_t kTaskColumns = 64, kTaskRuns = 16;

template <DType kSource>
float value_at(const char* data, int64_t index) {
  if constexpr (kSource == DType::kFp32)
    return reinterpret_cast<const float*>(data)[index];
  else
    return decode<float>(reinterpret_cast<const uint16_t*>(data)[index], format_of(kSource));
}

// Each loop runs along the source's rows, so that the compiler can vectorise it.
template <DType kSource>
void transform_run(const HadamardOp& op, int64_t run, int64_t first_column) {
  const int64_t row = run * kHadamardSize, width = std::min(kTaskColumns, op.columns - first_column);
  float lines[kHadamardSize][kTaskColumns] = {};
  for (int64_t i = 0; i < std::min<int64_t>(kHadamardSize, op.rows - row); ++i)
    for (int64_t c = 0; c < width; ++c)
      lines[i][c] = value_at<kSource>(op.source.data, (row + i) * op.columns + first_column + c);
  for (int64_t c = 0; c < kTaskColumns; ++c) {
    float values[kHadamardSize];
    for (int i = 0; i < kHadamardSize; ++i) values[i] = lines[i][c];
    hadamard(values);
    for (int i = 0; i < kHadamardSize; ++i) lines[i][c] = values[i];
  }
  uint16_t codes[kHadamardSize][kTaskColumns];
  for (int i = 0; i < kHadamardSize; ++i)
    for (int64_t c = 0; c < kTaskColumns; ++c)
      codes[i][c] = encode<true>(lines[i][c], format_of(DType::kBf16), {Rounding::kNearest, false}, 0);
  for (int64_t c = 0; c < width; ++c) {
    uint16_t* const to = op.target_run(first_column + c, run);
    for (int i = 0; i < kHadamardSize; ++i) to[i] = codes[i][c];
  }
}

void transform_on_host(const HadamardOp& op) {
  const int64_t across = ceil_div(op.columns, kTaskColumns);
  WideTypes::visit(op.source.type, [&]<DType kSource>() {
    cpu::parallel_for(across * ceil_div(op.runs(), kTaskRuns), 1, [&](int64_t task, int64_t) {
      const int64_t first_run = task / across * kTaskRuns;
      for (int64_t run = first_run; run < std::min(first_run + kTaskRuns, op.runs()); ++run)
        transform_run<kSource>(op, run, task % across * kTaskColumns);
    });
  });
}

}  // namespace

TensorView hadamard_transpose(OpContext& ctx, const TensorView& x) {
  const DType dtype = ctx.dtype_of("x", x);
  if (x.ndim() != 2) ctx.fail("x has shape ", x.shape, "; pass a matrix");
  const int64_t rows = x.shape[0], columns = x.shape[1];
  const TensorView target = ctx.output({}, {columns, round_up(rows, kHadamardSize)}, DType::kBf16);
  if (x.size() == 0) return target;
  const TensorView source = WideTypes::contains(dtype) ? ctx.dense(x) : convert(ctx, x, DType::kFp32);
  const HadamardOp op{source.elements(), rows, columns, target.as<uint16_t>()};
  if (ctx.on_gpu())
    ctx.with_gpu(ctx.device(), [&] { cuda::hadamard_transpose(op, ctx.stream()); });
  else
    ctx.unlocked([&] { transform_on_host(op); });
  return target;
}

}  // namespace mixprec::ops
