// Quantises to the block and integer formats, a tile at a time. A tile's amaxes are found and it is then cast while it
// is still in cache, so memory is read once. Only blocks that reach beyond a tile are measured in a pass of their own.
//
// The transposed result is also computed in the source's orientation, where its blocks are transposed. Its codes are
// collected for a whole tile, and then transposed as bytes.
#include "ops/params/block_quantize.hpp"
#include "cpu/kernel_table.hpp"
#include "cpu/quantize/amax.hpp"
#include "cpu/quantize/block_factors.hpp"
#include "cpu/quantize/quant_store.hpp"
#include "cpu/runtime/atomics.hpp"
#include "cpu/runtime/scratch.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "cpu/simd/random_bits.hpp"
#include "cpu/simd/transpose.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

constexpr int kTransposedRows = CodedStack::kTileSide, kTransposedColumns = 512;
constexpr int64_t kMostTileElements = 1 << 18;

struct TileCodes {
  alignas(64) char bytes[kTransposedRows][kTransposedColumns + 64];  // The padding spreads a column over cache sets.
};

struct Region {
  int64_t batch, row, column, rows, columns;
};

// The amaxes of kBlocks neighbouring blocks. Each has kLanes / kBlocks neighbouring lanes, and is their maximum.
template <DType kSource, int kWidth, int kBlocks = kLanes>
MIXPREC_INLINE I32 block_amaxes(const char* from) {
  if constexpr (kBlocks > 1) {
    return combine_pairs(block_amaxes<kSource, kWidth, kBlocks / 2>(from),
                         block_amaxes<kSource, kWidth, kBlocks / 2>(from + kBlocks / 2 * kWidth * size_of(kSource)),
                         [](I32 a, I32 b) MIXPREC_INLINE_LAMBDA { return max(a, b); });
  } else {
    I32 largest = magnitude_bits(load_values<kSource>(from));
    MIXPREC_UNROLL
    for (int i = kLanes; i < kWidth; i += kLanes)
      largest = max(largest, magnitude_bits(load_values<kSource>(from + i * size_of(kSource))));
    return largest;
  }
}

// Merges a piece of a row into the amaxes of its blocks. `skipped` values of the first block lie before it.
template <DType kSource>
void measure_row(const char* from, int64_t count, int64_t width, int64_t skipped, int32_t* amaxes) {
  constexpr int kBytes = size_of(kSource);
  int64_t i = 0;
  const auto by_vectors = [&](auto measure) MIXPREC_INLINE_LAMBDA {
    for (; i + kLanes * width <= count; i += kLanes * width, amaxes += kLanes)
      store(amaxes, max(load<I32>(amaxes), measure(from + i * kBytes)));
  };
  if (width == 1) by_vectors([](const char* at) { return magnitude_bits(load_values<kSource>(at)); });
  if (width == 16 && !skipped) by_vectors([](const char* at) { return block_amaxes<kSource, 16>(at); });
  if (width == 32 && !skipped) by_vectors([](const char* at) { return block_amaxes<kSource, 32>(at); });
  for (int64_t length = width - skipped; i < count; i += length, length = width, ++amaxes)
    *amaxes = max(*amaxes, largest_magnitude<kSource>(from + i * kBytes, min(length, count - i)));
}

struct CastRun {
  const char* from;
  char* to;
  int64_t count;
  BlockFactors::Reader multipliers;
  const uint16_t* rand_bits;
  int64_t ahead;  // The elements to prefetch lie this far on. Memory would otherwise be idle during the cast.
  bool packs;
};

template <DType kSource, CodeType kCode, bool kNearest>
void cast_run(CastRun run) {
  constexpr int kBytes = size_of(kSource);
  const int shift = bits_of(kCode) == 4 && run.packs;
  char padded[kQuadElements * kBytes], last_codes[kQuadElements];
  for (int64_t i = 0; i < run.count; i += kQuadElements) {
    const char* from = run.from + i * kBytes;
    char* to = run.to + (i >> shift);
    for (int line = 0; line < kQuadElements * kBytes; line += 64)
      __builtin_prefetch(from + run.ahead * kBytes + line, 0, 2);
    const int64_t left = run.count - i;
    if (__builtin_expect(left < kQuadElements, false)) {
      memset(padded, 0, sizeof padded);
      from = static_cast<char*>(memcpy(padded, from, left * kBytes)), to = last_codes;
    }
    F32 scaled[kQuadVectors];
    MIXPREC_UNROLL
    for (int v = 0; v < kQuadVectors; ++v)
      scaled[v] = load_values<kSource>(from + v * kLanes * kBytes) * run.multipliers.at(i + v * kLanes);
    store_quantized<kCode, kNearest>(to, scaled, run.rand_bits + i, run.packs);
    if (__builtin_expect(left < kQuadElements, false)) memcpy(run.to + (i >> shift), to, (left + shift) >> shift);
  }
}

// Replaces amaxes with multipliers. It stores the scales of the blocks from `first_stored` on.
template <Scheme kScheme>
void choose_scales(const ScaleChoice& choice, TensorScale tensor, int32_t* words, int64_t blocks, char* scales,
                   int64_t stride, int64_t first_stored) {
  constexpr int kBytes = size_of(kScaleOf<kScheme>);
  for (int64_t block = 0; block < blocks; block += kLanes) {
    const BlockScale<F32> chosen = block_scale<kScheme, F32>(load<I32>(words + block), choice, tensor);
    store(words + block, chosen.multiplier);
    char stored[kVectorBytes];
    store(stored, kBytes == 1 ? pack_bytes(chosen.stored, I32{}, I32{}, I32{}) : chosen.stored);
    if (stride == kBytes && block >= first_stored && block + kLanes <= blocks) {
      memcpy(scales + block * kBytes, stored, kLanes * kBytes);
    } else {
      for (int64_t i = max(block, first_stored); i < min(block + kLanes, blocks); ++i)
        memcpy(scales + i * stride, stored + (i - block) * kBytes, kBytes);
    }
  }
}

// What all tasks share. `sides` are the results in the source's coordinates.
struct Plan {
  explicit Plan(const BlockQuantizeOp& op) : op(op), sides{op.direct, op.transposed} {
    const CodedStack &direct = op.direct, &given = op.transposed;
    if (given.codes) {
      CodedStack& turned = sides[side_count++];
      turned.rows = given.columns, turned.columns = given.rows;
      turned.block_rows = given.block_columns, turned.block_columns = given.block_rows;
      turned.row_stride = given.column_stride, turned.column_stride = given.row_stride;
    } else {
      // A tile that is wider than a run has one block.
      const int64_t width = direct.block_columns;
      tile_columns = width <= kRun ? kRun / width * width : width <= kMostTileElements ? width : kRun;
      tile_rows = min(direct.block_rows, kMostTileElements / min(tile_columns, direct.columns));
    }
    WideTypes::visit(op.source.type, [&]<DType kSource>() {
      measure = measure_row<kSource>;
      visit_scheme<kFirstBlockScheme>(op.scheme, [&]<Scheme kScheme>() {
        constexpr CodeType kCode = kCodeOf<kScheme>;
        cast = op.rounding == Rounding::kNearest ? cast_run<kSource, kCode, true> : cast_run<kSource, kCode, false>;
        choose = choose_scales<kScheme>;
        // A task computes it, so that it does not obey the caller's floating-point environment.
        if constexpr (kHasTensorScale<kScheme>)
          parallel_for(1, 1, [&](int64_t, int64_t) { tensor = TensorScale::from<kScheme>(op.tensor_amax); });
        code_bits = bits_of(kCode);
      });
    });
  }

  bool is_measured_first(int side) const { return !sides[side].blocks_nest_in(tile_rows, tile_columns); }

  const BlockQuantizeOp& op;
  CodedStack sides[2];
  int side_count = 1, code_bits;
  int64_t tile_rows = kTransposedRows, tile_columns = kTransposedColumns;
  TensorScale tensor;
  decltype(&measure_row<DType::kFp32>) measure;
  void (*cast)(CastRun);
  decltype(&choose_scales<kFirstBlockScheme>) choose;
};

class Worker {
 public:
  explicit Worker(const Plan& plan) : plan_(plan), op_(plan.op), rand_bits_(op_.rounding, op_.philox) {}

  void measure_into_workspace(const Region& tile) {
    for (int side = 0; side < plan_.side_count; ++side)
      if (plan_.is_measured_first(side))
        for_each_band(plan_.sides[side], tile, [&](const Band& band) {
          measure(band);
          int32_t* const amaxes = amaxes_of(band);
          for (int64_t block = 0; block < band.blocks; ++block) atomic_max(amaxes[block], factors_.per_block()[block]);
        });
  }

  void quantize(const Region& tile) {
    const CodedStack& direct = op_.direct;
    cast_side(0, tile, [&](int64_t row, int64_t column) {
      return direct.row_codes(tile.batch, row) + column * plan_.code_bits / 8;
    });
    if (plan_.side_count == 1) return;

    const Scratch<TileCodes> scratch;
    auto& codes = (*scratch).bytes;
    cast_side(1, tile, [&](int64_t row, int64_t) { return codes[row - tile.row]; });
    const int per_byte = 8 / plan_.code_bits;
    if (per_byte == 2) {
      if (tile.rows % 2) memset(codes[tile.rows], 0, kTransposedColumns);
      for (int64_t row = 0; row < tile.rows; row += 2)
        for (int64_t i = 0; i < tile.columns; i += kVectorBytes)
          store(codes[row / 2] + i, load<U32>(codes[row] + i) | (load<U32>(codes[row + 1] + i) & 0x0F0F'0F0F) << 4);
    }
    transpose_bytes(codes[0], sizeof codes[0], op_.transposed.row_codes(tile.batch, tile.column) + tile.row / per_byte,
                    op_.transposed.row_bytes, ceil_div(tile.rows, per_byte), tile.columns);
  }

 private:
  // The part of a tile that lies in one row of blocks.
  struct Band : Region {
    const CodedStack& side;
    int64_t down, across, skipped, blocks;  // `skipped` columns of the first block lie before the band.
  };

  template <class Body>
  static void for_each_band(const CodedStack& side, const Region& tile, Body body) {
    const int64_t across = tile.column / side.block_columns, skipped = tile.column % side.block_columns;
    Band band{tile,   side,    tile.row / side.block_rows,
              across, skipped, ceil_div(skipped + tile.columns, side.block_columns)};
    for (const int64_t end = tile.row + tile.rows; band.row < end; band.row += band.rows, ++band.down) {
      band.rows = min((band.down + 1) * side.block_rows, end) - band.row;
      body(band);
    }
  }

  int64_t position(int64_t batch, int64_t row, int64_t column) const {
    return (batch * op_.direct.rows + row) * op_.direct.columns + column;
  }
  const char* source_at(int64_t position) const { return op_.source.data + position * size_of(op_.source.type); }

  static int32_t* amaxes_of(const Band& band) {
    return band.side.amaxes + (band.batch * band.side.blocks_down() + band.down) * band.side.blocks_across() +
           band.across;
  }

  void measure(const Band& band) {
    for (int64_t block = 0; block < band.blocks; block += kLanes) store(factors_.per_block() + block, I32{});
    for (int64_t row = band.row; row < band.row + band.rows; ++row)
      plan_.measure(source_at(position(band.batch, row, band.column)), band.columns, band.side.block_columns,
                    band.skipped, factors_.per_block());
  }

  // codes_at(row, column) is where the code of a value goes.
  template <class CodesAt>
  void cast_side(int index, const Region& tile, CodesAt codes_at) {
    const CodedStack& side = plan_.sides[index];
    const bool is_measured = plan_.is_measured_first(index), ends_row = tile.column + tile.columns == side.columns;
    const int64_t next_tile = tile.columns + (ends_row ? (tile.rows - 1) * side.columns : 0);
    for_each_band(side, tile, [&](const Band& band) {
      if (is_measured)
        memcpy(factors_.per_block(), amaxes_of(band), band.blocks * sizeof(int32_t));
      else
        measure(band);
      // A scale is stored by the tile that holds the first value of its block.
      const int64_t first_stored = band.row == band.down * side.block_rows ? band.skipped > 0 : band.blocks;
      plan_.choose(op_.choice, plan_.tensor, factors_.per_block(), band.blocks,
                   side.scale(band.batch, band.down, band.across), side.column_stride, first_stored);
      const BlockFactors::Reader multipliers = factors_.reader(band.skipped, band.columns, side.block_columns);
      for (int64_t row = band.row; row < band.row + band.rows; ++row)
        for (int64_t column = band.column, end = column + band.columns; column < end; column += kRun) {
          const int64_t first = position(band.batch, row, column), count = min<int64_t>(kRun, end - column);
          plan_.cast({source_at(first), codes_at(row, column), count, multipliers, rand_bits_.fill(first, count),
                      index == 0 ? next_tile : 0, index == 0});
        }
    });
  }

  const Plan& plan_;
  const BlockQuantizeOp& op_;
  RandomBitsBuffer rand_bits_;
  BlockFactors factors_;
};

void for_each_tile(const Plan& plan, void (Worker::*work)(const Region&)) {
  const CodedStack& stack = plan.op.direct;
  const int64_t down = ceil_div(stack.rows, plan.tile_rows), across = ceil_div(stack.columns, plan.tile_columns);
  const int64_t tile_elements = min(plan.tile_rows, stack.rows) * min(plan.tile_columns, stack.columns);
  parallel_for(
      stack.batches * down * across, ceil_div(4 * kTaskElements, tile_elements), [&](int64_t begin, int64_t end) {
        Worker worker(plan);
        for (int64_t index = begin; index < end; ++index) {
          const int64_t row = index / across % down * plan.tile_rows, column = index % across * plan.tile_columns;
          (worker.*work)({index / across / down, row, column, min(plan.tile_rows, stack.rows - row),
                          min(plan.tile_columns, stack.columns - column)});
        }
      });
}

}  // namespace

void block_quantize(const BlockQuantizeOp& op) {
  const Plan plan(op);
  bool measures_first = false;
  for (int side = 0; side < plan.side_count; ++side) {
    if (plan.sides[side].tensor_scale) *plan.sides[side].tensor_scale = plan.tensor.scale;
    if (!plan.is_measured_first(side)) continue;
    memset(plan.sides[side].amaxes, 0, plan.sides[side].blocks() * sizeof(int32_t));
    measures_first = true;
  }
  if (measures_first) for_each_tile(plan, &Worker::measure_into_workspace);
  for_each_tile(plan, &Worker::quantize);
}

}  // namespace mixprec::cpu::MIXPREC_ISA
