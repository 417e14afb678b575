// What the three quantize kernels share. Each holds its input on chip between measuring and casting.
#pragma once

#include "cuda/amax.cuh"
#include "cuda/launch.cuh"
#include "cuda/narrow.cuh"

namespace mixprec::cuda {

// One scale for the whole array.
void quantize_tensor(const QuantizeOp& op, Stream stream);
// 1x128, 128x128 and 128x1 blocks; returns false for any other.
bool quantize_tiles(const QuantizeOp& op, Stream stream);
// Any block, whole rows above all.
void quantize_blocks(const QuantizeOp& op, Stream stream);

template <Type kSource>
using SourceChunk = Chunk<kSource, 16 / size_of(kSource)>;

// Scales, rounds and stores chunks. The fp8 format is a run-time choice, which halves the kernel count.
template <Type kSource, bool kNearest>
class CodeWriter {
 public:
  static constexpr int kCount = 16 / size_of(kSource);

  __device__ __forceinline__ explicit CodeWriter(const QuantizeOp& op)
      : codes_(op.codes), noise_(kNearest ? Rounding::kNearest : op.rounding, op.noise) {}

  // `multiplier(i)` is that of the chunk's element i.
  template <class Multiplier>
  __device__ __forceinline__ void write(const SourceChunk<kSource>& chunk, ChunkPlace place, bool vectorised,
                                        Multiplier multiplier) const {
    // Every overflow saturates, so toward-zero differs from stochastic only in its noise.
    constexpr RoundingRule kRule{kNearest ? Rounding::kNearest : Rounding::kStochastic, true};
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = chunk[i] * multiplier(i);
    const ChunkNoise<kCount> noise = noise_.at<kCount>(place.first, vectorised);
    using Codes = Chunk<Type::kE4m3, kCount>;
    const Codes codes = codes_.type == Type::kE4m3
                            ? narrow<Type::kE4m3, kNearest>(values, kRule, noise)
                            : bit_cast<Codes>(narrow<Type::kE5m2, kNearest>(values, kRule, noise));
    store_chunk(codes, codes_.data, vectorised, place);
  }

 private:
  Elements codes_;
  NoiseSource noise_;
};

// Whether both arrays start on a chunk.
inline bool starts_aligned(const QuantizeOp& op) {
  return is_aligned(op.source.data, 16) && is_aligned(op.codes.data, 16 / size_of(op.source.type));
}

// Whether every row of every block is made of aligned, whole chunks.
inline bool blocks_are_aligned(const QuantizeOp& op, int64_t block_columns) {
  const int count = 16 / size_of(op.source.type);
  return starts_aligned(op) && op.grid.columns % count == 0 && block_columns % count == 0;
}

// Calls body.template operator()<kSource, kNearest>() for the op.
template <class Body>
void visit_quantize(const QuantizeOp& op, Body body) {
  WideTypes::visit(op.source.type, [&]<Type kSource>() {
    op.rounding == Rounding::kNearest ? body.template operator()<kSource, true>()
                                      : body.template operator()<kSource, false>();
  });
}

}  // namespace mixprec::cuda
