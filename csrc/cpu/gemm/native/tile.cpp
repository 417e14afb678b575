#include "cpu/gemm/native/tile.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

void add_terms(const Tile& tile, const char* row, DType type, float* sums) {
  WideTypes::visit(type, [&]<DType kType>() {
    const char* const terms = row + tile.first_column * size_of(kType);
    for (int i = 0; i < tile.columns; i += kLanes)
      store(sums + i, load<F32>(sums + i) + load_up_to<kType>(terms + i * size_of(kType), tile.columns - i));
  });
}

}  // namespace

bool finish_row(const Tile& tile, int64_t row, float* sums) {
  const auto& [op, band, first_column, columns] = tile;
  I32 largest = {};
  for (int i = 0; i < columns; i += kLanes) largest = max(largest, magnitude_bits(load<F32>(sums + i)));
  if (band.bias) add_terms(tile, band.bias, op.bias_type, sums);
  if (band.c) add_terms(tile, band.c + row * op.c_stride, op.out_type, sums);
  char* const out = band.out + row * op.out_stride + first_column * size_of(op.out_type);
  WideTypes::visit(op.out_type, [&]<DType kType>() {
    const auto round_quad = [](const char* from, QuadWriter writer, int64_t) {
      F32 values[kQuadVectors];
      MIXPREC_UNROLL
      for (int v = 0; v < kQuadVectors; ++v) values[v] = load<F32>(from + v * kVectorBytes);
      writer.put_values<kType, true>(values, {}, nullptr);
    };
    map_quads<sizeof(float), size_of(kType)>(reinterpret_cast<const char*>(sums), out, tile.columns, false, round_quad);
  });
  return max_lane(largest) < Ieee<float>::kInfinity;
}

}  // namespace mixprec::cpu::MIXPREC_ISA
