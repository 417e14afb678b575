// What the quantise kernels share. Each keeps its input on chip between finding the amax and casting.
#pragma once

#include "cuda/common/warp_reduce.cuh"
#include "cuda/cuda.hpp"
#include "cuda/quantize/quant_store.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda {

// Quantises with one scale for the whole array.
void quantize_tensor(const QuantizeOp& op, Stream stream);
// Quantises with any TileBlocks shape except whole rows. For other shapes it launches nothing and returns false.
bool quantize_tiles(const QuantizeOp& op, Stream stream);
// Quantises with blocks of any shape. It is tuned for whole rows.
void quantize_blocks(const QuantizeOp& op, Stream stream);

template <DType kSource>
using SourceVec = Vec<kSource, 16 / size_of(kSource)>;

// Scales, rounds and stores vectors. kDelayed is for a multiplier that did not come from these values' own amax.
template <DType kSource, bool kNearest, bool kDelayed = false>
class CodeWriter {
  static_assert(kListIs<Fp8Types, DType::kE4m3, DType::kE5m2>);  // visit_quantize checks the codes against that list.

 public:
  static constexpr int kCount = 16 / size_of(kSource);
  using Codes = Vec<DType::kE4m3, kCount>;

  __device__ __forceinline__ CodeWriter(const QuantizeOp& op, bool vectorised)
      : codes_(op.codes), rand_bits_(kNearest ? Rounding::kNearest : op.rounding, op.philox), vectorised_(vectorised) {}

  // Copying a writer is cheaper than making a new one, which may read the Philox offset from memory.
  __device__ __forceinline__ CodeWriter aligned_if(bool vectorised) const {
    CodeWriter writer = *this;
    writer.vectorised_ = vectorised;
    return writer;
  }

  // Calls body(writer) with a writer whose choices are compile-time constants. The fp8 format, the alignment and
  // rounding toward zero are run-time choices, which keeps the kernels few. Branching on them once here leaves
  // straight-line code for the usual case. `all_exist` says that every vector that the body writes is whole.
  template <class Body>
  __device__ __forceinline__ void specialised(bool all_exist, Body body) const {
    if (!(all_exist && vectorised_ && (kNearest || rand_bits_.is_random()))) {
      mark_unusual();
      return body(*this);
    }
    CodeWriter known = *this;
    known.vectorised_ = known.all_exist_ = true;
    if (!kNearest) known.rand_bits_.assume_random();
    if (codes_.type == DType::kE4m3) {
      known.codes_.type = DType::kE4m3;
      body(known);
    } else {
      known.codes_.type = DType::kE5m2;
      body(known);
    }
  }

  __device__ __forceinline__ VecRandomBits<kCount> rand_bits_at(VecRange range) const {
    return rand_bits_.at<kCount>(range.first, vectorised_);
  }

  // `multiplier(i)` gives the multiplier of the vector's element i.
  template <class Multiplier>
  __device__ __forceinline__ Codes encode(const SourceVec<kSource>& vec, VecRandomBits<kCount> rand_bits,
                                          Multiplier multiplier) const {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = vec[i] * multiplier(i);
      if (kDelayed) values[i] = unless_non_finite(values[i], vec[i]);
    }
    return codes_.type == DType::kE4m3 ? round_to_codes<CodeType::kE4m3, kNearest>(values, rand_bits)
                                       : round_to_codes<CodeType::kE5m2, kNearest>(values, rand_bits);
  }

  __device__ __forceinline__ void store(const Codes& codes, VecRange range) const {
    if (all_exist_) return codes.store(codes_.data, range.first);
    store_codes(codes, codes_.data, vectorised_, range);
    // Without this barrier, ptxas computes the random bits or the byte addresses of every vector at once, and runs out
    // of registers.
    __syncwarp(__activemask());
  }

  template <class Multiplier>
  __device__ __forceinline__ Codes write(const SourceVec<kSource>& vec, VecRange range, Multiplier multiplier) const {
    const Codes codes = encode(vec, rand_bits_at(range), multiplier);
    store(codes, range);
    return codes;
  }

 private:
  Elements codes_;
  RandomBitsSource rand_bits_;
  bool vectorised_, all_exist_ = false;
};

// Whether both arrays are aligned to a vector.
inline bool starts_aligned(const QuantizeOp& op) {
  return is_aligned(op.source.data, 16) && is_aligned(op.codes.data, 16 / size_of(op.source.type));
}

// Whether every row of every block is made of aligned, whole vectors.
inline bool blocks_are_aligned(const QuantizeOp& op, int64_t block_columns) {
  const int count = 16 / size_of(op.source.type);
  return starts_aligned(op) && op.grid.columns % count == 0 && block_columns % count == 0;
}

// Calls body.template operator()<kSource, kNearest>() for the op.
template <class Body>
void visit_quantize(const QuantizeOp& op, Body body) {
  Fp8Types::require(op.codes.type);
  WideTypes::visit(op.source.type, [&]<DType kSource>() {
    op.rounding == Rounding::kNearest ? body.template operator()<kSource, true>()
                                      : body.template operator()<kSource, false>();
  });
}

}  // namespace mixprec::cuda
