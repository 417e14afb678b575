// SwiGLU and its gradients, computed in float32 and rounded once. Each CTA maps one flat tile.
#include "cuda/cuda.hpp"
#include "cuda/rowwise/flat_input.cuh"
#include "cuda/runtime/launch.cuh"
#include "numerics/swiglu.hpp"
#include "ops/params/swiglu.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256;

// A thread has eight or six vectors in flight.
template <DType kStorage, bool kBackward>
using SwigluTile = FlatTile<kThreads, kBackward ? 2 : 4, vec_length(kStorage)>;

template <DType kStorage, bool kBackward>
__global__ void __launch_bounds__(kThreads) swiglu_kernel(const SwigluOp op) {
  constexpr int kCount = vec_length(kStorage), kVecs = kBackward ? 2 : 4;
  constexpr int kResults = SwigluResults<float, kBackward>::kCount;
  using Input = FlatInput<kStorage, kThreads, kVecs>;
  const SwigluTile<kStorage, kBackward> tile(blockIdx.x, op.count);
  const Input gate(op.gate, tile), up(op.up, tile), dy = kBackward ? Input(op.dy, tile) : up;
#pragma unroll
  for (int c = 0; c < kVecs; ++c) {
    float gates[kCount], ups[kCount], dys[kCount], results[kResults][kCount];
    gate.read(c, gates), up.read(c, ups), dy.read(c, dys);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto each = swiglu_of<kBackward, kStorage != kAnyType>(gates[i], ups[i], dys[i]);
#pragma unroll
      for (int r = 0; r < kResults; ++r) results[r][i] = each.of[r];
    }
#pragma unroll
    for (int r = 0; r < kResults; ++r)
      with_type<kStorage>(op.results[r].type, [&]<DType kType>() {
        store_vec(convert_rn<kType>(results[r]), op.results[r].data, tile.whole_vecs, tile(c));
      });
  }
}

template <bool kBackward>
void launch_swiglu(const SwigluOp& op, Stream stream) {
  WideTypes::visit(op.is_coarse() ? op.gate.type : kAnyType, [&]<DType kStorage>() {
    const int64_t tiles = ceil_div(op.count, SwigluTile<kStorage, kBackward>::kElements);
    launch(swiglu_kernel<kStorage, kBackward>, {tiles, kThreads}, stream, op);
  });
}

}  // namespace

void swiglu(const SwigluOp& op, Stream stream) {
  for (const Elements& array : {op.gate, op.up, op.dy, op.results[0], op.results[1]}) WideTypes::require(array.type);
  op.is_backward() ? launch_swiglu<true>(op, stream) : launch_swiglu<false>(op, stream);
}

}  // namespace mixprec::cuda
