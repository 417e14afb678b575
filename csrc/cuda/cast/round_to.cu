// Rounds values to any format, and stores them in their original dtype.
//
// Each CTA takes one flat tile. For 16-bit dtypes a warp first votes on whether all its values are within the format's
// range, and then skips the handling of overflow and NaN.
#include "cuda/common/convert.cuh"
#include "cuda/common/warp_reduce.cuh"
#include "cuda/cuda.hpp"
#include "cuda/ptx/arithmetic.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/params/cast_quantize.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256, kVecs = 4;

template <DType kType>
using RoundTile = FlatTile<kThreads, kVecs, vec_elements(kType, kType)>;

template <DType kType, bool kNearest>
__global__ void __launch_bounds__(kThreads)
    round_to_kernel(const RoundOp op, bool source_aligned, bool target_aligned) {
  constexpr int kCount = vec_elements(kType, kType);
  using Values = Vec<kType, kCount>;
  const RoundTile<kType> tile(blockIdx.x, op.count);
  const bool vectorised = target_aligned && tile.whole_vecs;
  Values vecs[kVecs];
  load_vecs(vecs, op.source.data, source_aligned && tile.whole_vecs, tile);

  VecRandomBits<kCount> rand_bits[kVecs] = {};
  if (!kNearest) RandomBitsSource(op.to.rule.rounding, op.philox).fill(rand_bits, tile);
  const auto round_all = [&]<bool kInRange>(bool vectorised) {
#pragma unroll
    for (int c = 0; c < kVecs; ++c) {
      struct {
        typename Values::Real values[kCount];
      } rounded;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        rounded.values[i] = round_value<kNearest, kInRange>(vecs[c][i], op.to, rand_bits[c][i]);
      if constexpr (size_of(kType) >= 4)
        store_vec(bit_cast<Values>(rounded), op.target, vectorised, tile(c));
      else
        store_vec(convert<kType, true>(rounded.values, {}), op.target, vectorised, tile(c));
    }
  };

  // Overflow and NaN cost as many instructions as the rounding does. With 16-bit elements that would make the kernel
  // limited by arithmetic and not by memory.
  if constexpr (is_half(kType)) {
    if (op.to.rule.saturate) {
#pragma unroll
      for (Values& vec : vecs)
#pragma unroll
        for (uint32_t& word : vec.words) word = ptx::clamp_x2<kType>(word, op.to.largest);
    }
    RunningAmax<kType> largest;
#pragma unroll
    for (const Values& vec : vecs) largest.add(vec);
    if (vectorised && __all_sync(kAllLanes, largest.bits() <= __float_as_int(float(op.to.largest))))
      return round_all.template operator()<true>(true);
    mark_unusual();
  }
  round_all.template operator()<false>(vectorised);
}

}  // namespace

void round_to(const RoundOp& op, Stream stream) {
  StoredTypes::visit(op.source.type, [&]<DType kType>() {
    constexpr int kBytes = vec_elements(kType, kType) * size_of(kType);
    launch(op.to.rule.rounding == Rounding::kNearest ? round_to_kernel<kType, true> : round_to_kernel<kType, false>,
           {ceil_div(op.count, RoundTile<kType>::kElements), kThreads}, stream, op, is_aligned(op.source.data, kBytes),
           is_aligned(op.target, kBytes));
  });
}

}  // namespace mixprec::cuda
