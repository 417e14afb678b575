// Quantises to the block and integer formats with blocks of any shape, and makes the transposed result from the same
// read.
//
// Each CTA takes a tile of 128 x 128, and each thread two strips of it. For the transposed result the values and their
// random bits cross through smem, after which the threads hold strips of the transpose and run the same code. The
// amaxes of blocks that lie within a tile meet in smem. Other blocks, which only integers have, are measured by a
// launch of their own, and a second turns their amaxes into scales and multipliers.
#include "cuda/common/fast_divmod.cuh"
#include "cuda/quantize/strip.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kSide = CodedStack::kTileSide, kStripsPerLine = kSide / kStrip;
constexpr int kThreads = 512, kStrips = kSide * kStripsPerLine / kThreads, kLinesApart = kSide / kStrips;

template <Scheme kScheme>
constexpr bool kHasAnyBlock = kScaleOf<kScheme> == ScaleType::kFp32;

struct BlockInTile {
  int down, across;
  bool is_corner;  // Whether the value is the block's first.
};

// One result, in its own coordinates.
struct Side {
  Side() : stack{} {}
  explicit Side(const CodedStack& given, int code_bits)
      : stack(given),
        block_rows(given.block_rows),
        block_columns(given.block_columns),
        tile_strides{kSide / given.block_rows * given.row_stride, kSide / given.block_columns * given.column_stride},
        amax_strides{given.blocks_down() * given.blocks_across(), given.blocks_across(), 1},
        has_wide_blocks(given.has_wide_blocks()),
        vectorised(given.columns % kStrip == 0 && is_aligned(given.codes, kStrip * code_bits / 8)) {}

  // The same amaxes, as the other orientation sees them.
  Side transposed() const {
    Side other = *this;
    std::swap(other.stack.rows, other.stack.columns);
    std::swap(other.stack.block_rows, other.stack.block_columns);
    std::swap(other.block_rows, other.block_columns);
    std::swap(other.amax_strides[1], other.amax_strides[2]);
    other.has_wide_blocks = other.stack.has_wide_blocks();
    return other;
  }

  // The word of a value's block in the workspace.
  __device__ __forceinline__ int32_t* word(int64_t batch, int64_t row, int64_t column) const {
    return stack.amaxes + batch * amax_strides[0] + block_rows.quotient(row) * amax_strides[1] +
           block_columns.quotient(column) * amax_strides[2];
  }

  // The block of a value, where blocks lie within tiles. MX and nvfp4 have one width, and are one row high or square.
  template <Scheme kScheme>
  __device__ __forceinline__ BlockInTile block_in_tile(int32_t row, int32_t column) const {
    if constexpr (kHasAnyBlock<kScheme>) {
      const int32_t remainders = block_rows.divmod(row) | block_columns.divmod(column);
      return {row, column, remainders == 0};
    } else {
      constexpr int kWidth = kBlockColumnsOf<kScheme>;
      const int shift = int(stack.block_rows) == 1 ? 0 : ceil_log2(kWidth);
      return {row >> shift, column / kWidth, row == row >> shift << shift && column % kWidth == 0};
    }
  }

  CodedStack stack;  // Its codes are null if a launch leaves this side out.
  FastDivmod block_rows, block_columns;
  int64_t tile_strides[2];  // From one tile's scales to the next one's, down and across, if blocks lie within tiles.
  int64_t amax_strides[3];
  bool has_wide_blocks, vectorised;
};

struct TilePlan {
  Side sides[2];
  FastDivmod tiles_across, tiles_down;
  bool source_vectorised;
};

// A thread's strips of a tile. Eight neighbouring threads hold one line of it. Whatever counts tiles, or counts within
// one, has 32 bits, which leaves the registers to the values.
struct Strips {
  __device__ __forceinline__ Strips(const CodedStack& stack, const TilePlan& plan) : batch(blockIdx.x) {
    across = plan.tiles_across.divmod(batch);
    down = plan.tiles_down.divmod(batch);
    height = min<int64_t>(stack.rows - int64_t(down) * kSide, kSide);
    width = min<int64_t>(stack.columns - int64_t(across) * kSide, kSide);
  }

  __device__ __forceinline__ static int line(int s) { return threadIdx.x / kStripsPerLine + s * kLinesApart; }
  __device__ __forceinline__ static int offset() { return threadIdx.x % kStripsPerLine * kStrip; }
  __device__ __forceinline__ int64_t row(int s) const { return int64_t(down) * kSide + line(s); }
  __device__ __forceinline__ int64_t column() const { return int64_t(across) * kSide + offset(); }

  __device__ __forceinline__ int count(int s) const {
    return line(s) < height ? max(min(width - offset(), kStrip), 0) : 0;
  }
  __device__ __forceinline__ int64_t position(const CodedStack& stack, int s) const {
    return (batch * stack.rows + row(0)) * stack.columns + column() + s * kLinesApart * stack.columns;
  }

  __device__ __forceinline__ void load(const BlockQuantizeOp& op, bool vectorised) {
    visit_wide(op.source.type, [&]<DType kSource>() {
      SourceStrip<kSource> loaded[kStrips];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) loaded[s].load(op.source.data, position(op.direct, s), count(s), vectorised);
      if (vectorised)
        for (auto& strip : loaded) strip.exchange();
#pragma unroll
      for (int i = 0; i < kStrips * kStrip; ++i) values[i / kStrip][i % kStrip] = loaded[i / kStrip][i % kStrip];
    });
  }

  __device__ __forceinline__ int32_t amax_bits(int s) const {
    RunningAmax<DType::kFp32> largest;
    largest.add(bit_cast<Vec<DType::kFp32, kStrip>>(values[s]));
    return largest.bits();
  }

  struct Values {
    float at[kStrip];
    __device__ __forceinline__ float& operator[](int i) { return at[i]; }
    __device__ __forceinline__ float operator[](int i) const { return at[i]; }
  };

  int32_t batch, down, across;  // Which tile it is.
  int height, width;            // How much of the tile exists.
  Values values[kStrips];
};

// A tile on its way to the other orientation. A swizzle of the runs of 16 bytes keeps both the writes along rows and
// the reads down columns free of bank conflicts.
union SmemTile {
  float values[kSide * kSide];
  uint16_t rand_bits[kSide * kSide];  // They cross after the values, since not every GPU has room for both.

  template <class Element>
  __device__ __forceinline__ static int index(int row, int column) {
    constexpr int kRun = 16 / sizeof(Element);
    return row * kSide + (column ^ (row / kStrip * kRun) ^ (column / (8 * kRun) * kRun));
  }

  __device__ __forceinline__ void put(const Strips& strips, int s) {
#pragma unroll
    for (int i = 0; i < kStrip; i += 4) {
      const float* four = strips.values[s].at + i;
      *reinterpret_cast<float4*>(values + index<float>(Strips::line(s), Strips::offset() + i)) = {four[0], four[1],
                                                                                                  four[2], four[3]};
    }
  }

  __device__ __forceinline__ void put(VecRandomBits<kStrip> bits, int s) {
#pragma unroll
    for (int i = 0; i < kStrip; i += 8) {
      const uint32_t* four = bits.words + i / 2;
      *reinterpret_cast<uint4*>(rand_bits + index<uint16_t>(Strips::line(s), Strips::offset() + i)) = {
          four[0], four[1], four[2], four[3]};
    }
  }

  __device__ __forceinline__ void take_transposed(Strips& strips) const {
    const int down = strips.down, height = strips.height;
    strips.down = strips.across, strips.across = down;
    strips.height = strips.width, strips.width = height;
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const float* const first = values + index<float>(Strips::offset(), Strips::line(s));
#pragma unroll
      for (int i = 0; i < kStrip; ++i) strips.values[s][i] = first[i * kSide];
    }
  }

  __device__ __forceinline__ VecRandomBits<kStrip> transposed_rand_bits(int s) const {
    const uint16_t* const first = rand_bits + index<uint16_t>(Strips::offset(), Strips::line(s));
    VecRandomBits<kStrip> bits;
#pragma unroll
    for (int i = 0; i < kStrip; i += 2) bits.words[i / 2] = first[i * kSide] | uint32_t(first[(i + 1) * kSide]) << 16;
    return bits;
  }
};

__device__ __forceinline__ SmemTile& smem_tile() {
  extern __shared__ uint4 tile_memory[];
  return *reinterpret_cast<SmemTile*>(tile_memory);
}

__device__ __forceinline__ void merge_amaxes(const Side& side, const Strips& strips) {
  const bool spans_line = side.stack.block_columns % kSide == 0 || side.stack.block_columns == side.stack.columns;
#pragma unroll
  for (int s = 0; s < kStrips; ++s) {
    const int count = strips.count(s);
    if (side.has_wide_blocks) {
      int32_t amax = strips.amax_bits(s);
      if (spans_line)
        for (int distance = kStripsPerLine / 2; distance > 0; distance /= 2)
          amax = max(amax, __shfl_xor_sync(kAllLanes, amax, distance));
      if (count > 0 && (!spans_line || Strips::offset() == 0))
        atomicMax(side.word(strips.batch, strips.row(s), strips.column()), amax);
    } else {
#pragma unroll
      for (int i = 0; i < kStrip; ++i)
        if (i < count)
          atomicMax(side.word(strips.batch, strips.row(s), strips.column() + i), magnitude_bits(strips.values[s][i]));
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2) block_amaxes_kernel(const BlockQuantizeOp op, const TilePlan plan) {
  Strips strips(op.direct, plan);
  strips.load(op, plan.source_vectorised);
  if (plan.sides[0].stack.codes) merge_amaxes(plan.sides[0], strips);
  if (!plan.sides[1].stack.codes) return;
#pragma unroll
  for (int s = 0; s < kStrips; ++s) smem_tile().put(strips, s);
  __syncthreads();
  smem_tile().take_transposed(strips);
  merge_amaxes(plan.sides[1], strips);
}

// Replaces each amax in the workspace with its multiplier.
template <Scheme kScheme>
__global__ void __launch_bounds__(kThreads) block_scales_kernel(const CodedStack stack, const ScaleChoice choice,
                                                                const FastDivmod across, const FastDivmod down) {
  const int64_t block = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  int64_t batch = block;
  const int64_t column = across.divmod(batch), row = down.divmod(batch);
  if (batch >= stack.batches) return;
  const BlockScale<float> scale = block_scale<kScheme, float>(stack.amaxes[block], choice, {1, 1});
  store_scale<kScheme>(stack.scale(batch, row, column), scale.stored);
  stack.amaxes[block] = __float_as_int(scale.multiplier);
}

// The whole CTA must call it, and `amaxes` must be zero. rand_bits_of(s) gives the random bits of strip s, and is
// called after a barrier.
template <Scheme kScheme, bool kNearest, bool kNarrow, class RandBitsOf>
__device__ __forceinline__ void quantize_side(const BlockQuantizeOp& op, const Side& side, Strips& strips,
                                              TensorScale tensor, int32_t (&amaxes)[kSide][kStripsPerLine],
                                              RandBitsOf rand_bits_of) {
  constexpr CodeType kCode = kCodeOf<kScheme>;
  const CodedStack& stack = side.stack;
  const bool is_measured = kHasAnyBlock<kScheme> && stack.amaxes;
  const auto block_of = [&](int s) { return side.block_in_tile<kScheme>(Strips::line(s), Strips::offset()); };
  const auto amax_of = [&](int s) -> int32_t& { return amaxes[block_of(s).down][block_of(s).across]; };
  if (!is_measured) {
#pragma unroll
    for (int s = 0; s < kStrips; ++s)
      if (strips.count(s) > 0) atomicMax(&amax_of(s), strips.amax_bits(s));
  }
  __syncthreads();

  char* const codes = stack.row_codes(strips.batch, strips.row(0)) + (strips.column() >> (bits_of(kCode) == 4));
  char* const scales =
      stack.scale(strips.batch, 0, 0) + strips.down * side.tile_strides[0] + strips.across * side.tile_strides[1];
#pragma unroll
  for (int s = 0; s < kStrips; ++s) {
    const int count = strips.count(s);
    if (count == 0) continue;
    const int64_t row = strips.row(s), column = strips.column();
    float multiplier = 1;
    if (!is_measured) {
      const BlockScale<float> scale = block_scale<kScheme, float>(amax_of(s), op.choice, tensor);
      multiplier = scale.multiplier;
      if (const auto [down, across, is_corner] = block_of(s); is_corner)
        store_scale<kScheme>(scales + down * stack.row_stride + across * stack.column_stride, scale.stored);
    } else if (!kNarrow || side.has_wide_blocks) {
      multiplier = __int_as_float(*side.word(strips.batch, row, column));
    } else {
      mark_unusual();
#pragma unroll
      for (int i = 0; i < kStrip; ++i) {
        const float own = i < count ? __int_as_float(*side.word(strips.batch, row, column + i)) : 0;
        strips.values[s][i] = isnan(own) ? 0 : strips.values[s][i] * own;
        __syncwarp(__activemask());  // Without it, ptxas computes every address at once, and runs out of registers.
      }
    }
    store_strip<kCode, kNearest>(codes + s * kLinesApart * stack.row_bytes, count, side.vectorised, strips.values[s],
                                 rand_bits_of(s), multiplier);
  }
}

// kNarrow allows blocks that cut a strip. Like random bits, they take more registers than two CTAs of an SM can have.
template <Scheme kScheme, bool kNearest, bool kNarrow>
__global__ void __launch_bounds__(kThreads, kNearest && !kNarrow ? 2 : 1)
    block_quantize_tiles_kernel(const BlockQuantizeOp op, const TilePlan plan) {
  __shared__ int32_t amaxes[2][kSide][kStripsPerLine];
  Strips strips(op.direct, plan);
  strips.load(op, plan.source_vectorised);
  const bool transposes = op.transposed.codes;
#pragma unroll
  for (int s = 0; s < kStrips; ++s) {
    amaxes[0][Strips::line(s)][Strips::offset() / kStrip] = amaxes[1][Strips::line(s)][Strips::offset() / kStrip] = 0;
    if (transposes) smem_tile().put(strips, s);
  }
  const TensorScale tensor = publish_tensor_scale<kScheme>(op);
  const RandomBitsSource source(kNearest ? Rounding::kNearest : op.rounding, op.philox);
  VecRandomBits<kStrip> rand_bits[kStrips];
  const auto draw = [&](bool aligned) {
#pragma unroll
    for (int s = 0; s < kStrips; ++s) rand_bits[s] = strip_rand_bits(source, strips.position(op.direct, s), aligned);
  };
  if (kNearest || op.direct.columns % kElementsPerCounter == 0)
    draw(true);
  else
    mark_unusual(), draw(false);
  __syncthreads();

  quantize_side<kScheme, kNearest, kNarrow>(op, plan.sides[0], strips, tensor, amaxes[0],
                                            [&](int s) { return rand_bits[s]; });
  if (!transposes) return;
  smem_tile().take_transposed(strips);
  if (source.is_random()) {
    __syncthreads();
#pragma unroll
    for (int s = 0; s < kStrips; ++s) smem_tile().put(rand_bits[s], s);
  }
  quantize_side<kScheme, kNearest, kNarrow>(op, plan.sides[1], strips, tensor, amaxes[1], [&](int s) {
    return source.is_random() ? smem_tile().transposed_rand_bits(s) : VecRandomBits<kStrip>{};
  });
}

void launch_on_tiles(void (*kernel)(BlockQuantizeOp, TilePlan), const BlockQuantizeOp& op, const TilePlan& plan,
                     Stream stream) {
  const CodedStack& stack = op.direct;
  const int smem_bytes = plan.sides[1].stack.codes ? sizeof(SmemTile) : 0;
  if (smem_bytes) allow_smem_bytes(kernel, smem_bytes);
  launch(kernel, {stack.batches * ceil_div(stack.rows, kSide) * ceil_div(stack.columns, kSide), kThreads, smem_bytes},
         stream, op, plan);
}

// Fills the workspace of each side that has one with its amaxes.
void measure(const BlockQuantizeOp& op, const TilePlan& plan, Stream stream) {
  TilePlan pending = plan;
  const auto flush = [&] {
    if (pending.sides[0].stack.codes || pending.sides[1].stack.codes)
      launch_on_tiles(block_amaxes_kernel, op, pending, stream);
    pending.sides[0] = pending.sides[1] = Side();
  };
  pending.sides[0] = pending.sides[1] = Side();
  for (int index = 0; index < 2; ++index) {
    const Side& side = plan.sides[index];
    if (!side.stack.amaxes) continue;
    fill_zero(side.stack.amaxes, side.stack.blocks() * sizeof(int32_t), stream);
    // Tall and narrow blocks need far fewer atomics in the other orientation.
    const bool turns = !side.has_wide_blocks && side.transposed().has_wide_blocks;
    if (pending.sides[index ^ turns].stack.codes) flush();
    pending.sides[index ^ turns] = turns ? side.transposed() : side;
  }
  flush();
}

}  // namespace

void block_quantize_tiles(const BlockQuantizeOp& op, Stream stream) {
  const CodedStack& stack = op.direct;
  const int code_bits = bits_of(kQuantFormats[int(op.scheme)].code);
  const TilePlan plan{{Side(stack, code_bits), op.transposed.codes ? Side(op.transposed, code_bits) : Side()},
                      ceil_div(stack.columns, kSide),
                      ceil_div(stack.rows, kSide),
                      stack.columns % kStrip == 0 && is_aligned(op.source.data, 16)};
  visit_scheme<kFirstBlockScheme>(op.scheme, [&]<Scheme kScheme>() {
    if constexpr (kHasAnyBlock<kScheme>) {
      measure(op, plan, stream);
      for (const CodedStack* each : {&op.direct, &op.transposed})
        if (each->amaxes)
          launch(block_scales_kernel<kScheme>, {ceil_div(each->blocks(), kThreads), kThreads}, stream, *each, op.choice,
                 each->blocks_across(), each->blocks_down());
    }
    constexpr bool kMayBeNarrow = kHasAnyBlock<kScheme>;
    const bool is_narrow = !stack.has_wide_blocks() || (op.transposed.codes && !op.transposed.has_wide_blocks());
    launch_on_tiles(op.rounding != Rounding::kNearest ? block_quantize_tiles_kernel<kScheme, false, kMayBeNarrow>
                    : is_narrow                       ? block_quantize_tiles_kernel<kScheme, true, kMayBeNarrow>
                                                      : block_quantize_tiles_kernel<kScheme, true, false>,
                    op, plan, stream);
  });
}

}  // namespace mixprec::cuda
