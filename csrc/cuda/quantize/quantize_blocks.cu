// Quantises with scale blocks of any shape, and above all with one scale per row.
//
// A group of 1 to 1024 threads takes each block, and small groups share a CTA. The group loads its block into
// registers, reduces the amax, and casts from those registers. So up to 128 KiB of a block is read once, and the rest
// of a larger block is read twice.
#include "cuda/common/fast_divmod.cuh"
#include "cuda/quantize/quantize.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kVecs = 8, kMinThreads = 256, kMaxThreads = 1024;

struct BlockPlan {
  FastDivmod across, down, vecs_per_row;
  int64_t blocks, vecs_per_block;
  int group_shift;  // log2 of the number of threads that share a scale block.
  bool vectorised;
};

template <DType kSource, bool kNearest>
__global__ void __launch_bounds__(kMaxThreads) quantize_blocks_kernel(const QuantizeOp op, const BlockPlan plan) {
  using Writer = CodeWriter<kSource, kNearest>;
  constexpr int kCount = Writer::kCount;
  __shared__ int32_t scratch[32];
  const BlockGrid& grid = op.grid;
  const int group = 1 << plan.group_shift, member = threadIdx.x & (group - 1);
  const int64_t block = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) >> plan.group_shift;
  int64_t batch = block;
  const int64_t across = plan.across.divmod(batch), down = plan.down.divmod(batch);
  const int64_t origin = grid.position(batch, down * grid.block_rows, across * grid.block_columns);
  const int64_t rows = block < plan.blocks ? min(grid.block_rows, grid.rows - down * grid.block_rows) : 0;
  const int64_t columns = min(grid.block_columns, grid.columns - across * grid.block_columns);
  float* const scale = member == 0 && rows > 0 ? &grid.scale(batch, down, across) : nullptr;

  const auto range_of = [&](int64_t vec) {
    int64_t row = 0;
    if (grid.block_rows > 1) row = vec, vec = plan.vecs_per_row.divmod(row);
    const int64_t column = vec * kCount;
    return VecRange{origin + row * grid.columns + column,
                    row < rows && column < columns ? int(min<int64_t>(columns - column, kCount)) : 0};
  };
  const auto reg_range = [&](int c) { return range_of(member + c * group); };

  // The excess that does not fit in registers is reduced first and cast last, so it never needs registers at the same
  // time as the rest of the block.
  RunningAmax<kSource> largest;
  const auto for_excess = [&](auto use) {
    for (int64_t vec = member + kVecs * group; vec < plan.vecs_per_block; vec += 2 * group) {
      const auto range = [&](int c) { return range_of(vec + c * group); };
      SourceVec<kSource> pair[2];
      load_vecs(pair, op.source.data, plan.vectorised, range);
      use(pair[0], range(0));
      use(pair[1], range(1));
    }
  };
  for_excess([&](const auto& vec, VecRange) { largest.add(vec); });

  SourceVec<kSource> regs[kVecs];
  load_vecs(regs, op.source.data, plan.vectorised, reg_range);
#pragma unroll
  for (const auto& vec : regs) largest.add(vec);
  const float multiplier = multiplier_for<float>(thread_group_max(largest.bits(), group, scratch), op.scale_rule);
  if (scale) *scale = scale_for(multiplier);

  const Writer writer(op, plan.vectorised);
  const auto write = [&](const auto& vec, VecRange range) {
    if (range.count > 0) writer.write(vec, range, [&](int) { return multiplier; });
  };
#pragma unroll
  for (int c = 0; c < kVecs; ++c) write(regs[c], reg_range(c));
  for_excess(write);
}

// The fast path for per-token scales: blocks that are one row high, aligned, fit in registers and number under 2^31.
template <DType kSource, bool kNearest>
__global__ void __launch_bounds__(kMaxThreads) quantize_rows_kernel(const QuantizeOp op, const BlockPlan plan) {
  using Writer = CodeWriter<kSource, kNearest>;
  __shared__ int32_t scratch[32];
  const BlockGrid& grid = op.grid;
  const int group = 1 << plan.group_shift, member = threadIdx.x & (group - 1);
  const uint32_t block = blockIdx.x * (blockDim.x >> plan.group_shift) + (threadIdx.x >> plan.group_shift);
  int32_t row = block;
  const int32_t across = plan.across.divmod(row), start = member * Writer::kCount, step = group * Writer::kCount;
  const int64_t first_column = int64_t(across) * int32_t(grid.block_columns);
  const int64_t first = uint32_t(row) * grid.columns + first_column + start;
  const int left = block < uint32_t(plan.blocks) ? min(grid.block_columns, grid.columns - first_column) - start : 0;

  SourceVec<kSource> regs[kVecs];
  load_vecs(regs, op.source.data + first * size_of(kSource), true,
            [&](int c) { return VecRange{c * step, left > c * step}; });
  const Writer writer(op, true);
  RunningAmax<kSource> largest;
#pragma unroll
  for (const auto& vec : regs) largest.add(vec);
  const float multiplier = multiplier_for<float>(thread_group_max(largest.bits(), group, scratch), op.scale_rule);
  if (member == 0 && left > 0) {
    const int32_t down = plan.down.divmod(row);
    grid.scale(row, down, across) = scale_for(multiplier);
  }

  writer.specialised(true, [&](const Writer& writer) {
#pragma unroll
    for (int c = 0; c < kVecs; ++c) {
      if (left <= c * step) return;
      writer.write(regs[c], {first + c * step, Writer::kCount}, [&](int) { return multiplier; });
    }
  });
}

}  // namespace

void quantize_blocks(const QuantizeOp& op, Stream stream) {
  const BlockGrid& grid = op.grid;
  const int64_t vecs_per_row = ceil_div(grid.block_columns * size_of(op.source.type), 16);
  const int64_t vecs = grid.block_rows * vecs_per_row,
                blocks = grid.batches * grid.blocks_down() * grid.blocks_across();
  // A group has up to 8 threads side by side, to read whole cache lines. Beyond that it is as small as can hold the
  // block.
  const int64_t wanted = max(ceil_div(vecs, kVecs), min<int64_t>(vecs_per_row, 8));
  const int group = std::bit_ceil(uint64_t(min<int64_t>(wanted, kMaxThreads))), threads = max(group, kMinThreads);
  const BlockPlan plan{grid.blocks_across(),
                       grid.blocks_down(),
                       vecs_per_row,
                       blocks,
                       vecs,
                       std::countr_zero(unsigned(group)),
                       blocks_are_aligned(op, grid.block_columns)};
  const bool plain_rows = grid.block_rows == 1 && plan.vectorised && vecs <= kVecs * group && blocks <= INT32_MAX;
  visit_quantize(op, [&]<DType kSource, bool kNearest>() {
    launch(plain_rows ? quantize_rows_kernel<kSource, kNearest> : quantize_blocks_kernel<kSource, kNearest>,
           {ceil_div(blocks * group, threads), threads}, stream, op, plan);
  });
}

void quantize(const QuantizeOp& op, Stream stream) {
  if (op.grid.is_one_block())
    quantize_tensor(op, stream);
  else if (!quantize_tiles(op, stream))
    quantize_blocks(op, stream);
}

}  // namespace mixprec::cuda
