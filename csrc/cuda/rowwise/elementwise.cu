// exp, log, pow and the squared error, computed in float32 and rounded once.
//
// Each CTA maps one flat tile. If every array has the same 16-bit dtype, the kernel uses the faster approximations of
// numerics/elementary.hpp. A reduced squared error takes persistent CTAs, and ends with loss_reduction.cuh.
#include "cuda/rowwise/flat_input.cuh"
#include "cuda/rowwise/loss_reduction.cuh"
#include "cuda/runtime/launch.cuh"
#include "numerics/rowwise/squared_error.hpp"
#include "ops/params/dtype_checks.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = kLossThreads, kVecs = 4;

template <DType kStorage>
using Tile = FlatTile<kThreads, kVecs, vec_length(kStorage)>;
template <DType kStorage>
using Input = FlatInput<kStorage, kThreads, kVecs>;

// Stores f(x...) for each element, where x... is that element of each input.
template <DType kStorage, class F, class... Inputs>
__device__ __forceinline__ void write_tile(const ElementwiseOp& op, const Tile<kStorage>& tile, F f,
                                           const Inputs&... inputs) {
  constexpr int kCount = vec_length(kStorage);
  struct Values {
    float of[kCount];
  };
#pragma unroll
  for (int c = 0; c < kVecs; ++c) {
    const auto read = [c](const Input<kStorage>& input) {
      Values values;
      input.read(c, values.of);
      return values;
    };
    float results[kCount];
    [&](const auto&... values) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) results[i] = f(values.of[i]...);
    }(read(inputs)...);
    with_type<kStorage>(op.out.type, [&]<DType kType>() {
      store_vec(convert_rn<kType>(results), op.out.data, tile.whole_vecs, tile(c));
    });
  }
}

template <ElementwiseFunction kFunction, DType kStorage>
__global__ void __launch_bounds__(kThreads) elementwise_kernel(const ElementwiseOp op, const Power power) {
  constexpr bool kCoarse = kStorage != kAnyType;
  const Tile<kStorage> tile(blockIdx.x, op.count);
  const Input<kStorage> x(op.x, tile);
  const auto write = [&](auto f, const auto&... others) { write_tile<kStorage>(op, tile, f, x, others...); };
  if constexpr (kFunction == ElementwiseFunction::kExp) {
    write([](float x) { return kCoarse ? coarse_exponential(x) : exponential(x); });
  } else if constexpr (kFunction == ElementwiseFunction::kLog) {
    write([](float x) { return kCoarse ? coarse_logarithm(x) : logarithm(x); });
  } else if constexpr (kFunction == ElementwiseFunction::kPow) {
    if constexpr (kCoarse)
      write([&](float x) { return power.coarse(x); });
    else if (power.form() == Power::Form::kWhole)
      write([&](float x) { return power.whole(x); });
    else if (power.form() == Power::Form::kRoot)
      write([&](float x) { return power.root(x); });
    else
      write([&](float x) { return power.general(x); });
  } else {
    static_assert(
        kFunction == ElementwiseFunction::kSquaredError || kFunction == ElementwiseFunction::kSquaredErrorBackward,
        "this function needs a branch of its own");
    const Input<kStorage> target(op.target, tile);
    const float slope = squared_error_slope(op);
    if constexpr (kFunction == ElementwiseFunction::kSquaredError) {
      write([](float x, float target) { return squared_error(x, target); }, target);
    } else if (kCoarse || !op.dloss.each) {
      const float dloss = op.dloss.at(0);
      write([=](float x, float target) { return squared_error_gradient(x, target, dloss, slope); }, target);
    } else if constexpr (!kCoarse) {
      const Input<kStorage> dloss(op.dloss.as_elements(), tile);
      write([=](float x, float target, float dloss) { return squared_error_gradient(x, target, dloss, slope); }, target,
            dloss);
    }
  }
}

template <DType kStorage>
__global__ void __launch_bounds__(kThreads, 4)
    squared_error_kernel(const ElementwiseOp op, int64_t tiles, const LossReduction reduction) {
  constexpr int kCount = vec_length(kStorage);
  LossPartial mine{0, blockIdx.x == 0 && threadIdx.x == 0 ? double(op.count) : 0};
  for (int64_t index = blockIdx.x; index < tiles; index += gridDim.x) {
    const Tile<kStorage> tile(index, op.count);
    const Input<kStorage> x(op.x, tile), target(op.target, tile);  // Both are zero past the end.
    float sum = 0;
#pragma unroll
    for (int c = 0; c < kVecs; ++c) {
      float errors[kCount], targets[kCount];
      x.read(c, errors), target.read(c, targets);
#pragma unroll
      for (int i = 0; i < kCount; ++i) errors[i] = squared_error(errors[i], targets[i]);
      sum += reduce_values<Sum, kCount>(errors);
    }
    mine.sum += sum;
  }
  reduction.add(mine);
}

__global__ void __launch_bounds__(kThreads) to_float64_kernel(const ElementwiseOp op) {
  const FlatTile<kThreads, kVecs, 2> tile(blockIdx.x, op.count);
  Vec<DType::kFp32, 2> vecs[kVecs];
  load_vecs(vecs, op.x.data, tile.whole_vecs, tile);
#pragma unroll
  for (int c = 0; c < kVecs; ++c) {
    const double2 wide{vecs[c][0], vecs[c][1]};
    store_vec(bit_cast<Vec<DType::kFp64, 2>>(wide), op.out.data, tile.whole_vecs, tile(c));
  }
}

void total_squared_error(const ElementwiseOp& op, Stream stream) {
  const LossReduction reduction{LossReduction::kind_of(op.reduction), reinterpret_cast<float*>(op.out.data),
                                reinterpret_cast<LossPartial*>(op.workspace)};
  WideTypes::visit(storage_of({op.x, op.target}), [&]<DType kStorage>() {
    const int64_t tiles = ceil_div(op.count, Tile<kStorage>::kElements);
    const int ctas = min<int64_t>(max<int64_t>(tiles, 1), min(4 * device_info(stream.device).sms, kMaxLossCtas));
    launch(squared_error_kernel<kStorage>, {ctas, kThreads}, stream, op, tiles, reduction);
    reduction.finish(ctas, stream);
  });
}

template <ElementwiseFunction kFunction>
void launch_map(const ElementwiseOp& op, Stream stream) {
  const Power power(op.exponent);
  const bool needs_float32 = op.dloss.each || (kFunction == ElementwiseFunction::kPow && !power.may_be_coarse());
  WideTypes::visit(needs_float32 ? kAnyType : storage_of({op.x, op.target, op.out}), [&]<DType kStorage>() {
    launch(elementwise_kernel<kFunction, kStorage>, {ceil_div(op.count, Tile<kStorage>::kElements), kThreads}, stream,
           op, power);
  });
}

}  // namespace

void elementwise(const ElementwiseOp& op, Stream stream) {
  check_dtypes(op);
  switch (op.function) {
    case ElementwiseFunction::kExp: return launch_map<ElementwiseFunction::kExp>(op, stream);
    case ElementwiseFunction::kLog: return launch_map<ElementwiseFunction::kLog>(op, stream);
    case ElementwiseFunction::kPow: return launch_map<ElementwiseFunction::kPow>(op, stream);
    case ElementwiseFunction::kSquaredError:
      if (op.reduction != Reduction::kNone) return total_squared_error(op, stream);
      return launch_map<ElementwiseFunction::kSquaredError>(op, stream);
    case ElementwiseFunction::kSquaredErrorBackward:
      return launch_map<ElementwiseFunction::kSquaredErrorBackward>(op, stream);
    case ElementwiseFunction::kToFloat64:
      return launch(to_float64_kernel, {ceil_div(op.count, 2 * kThreads * kVecs), kThreads}, stream, op);
  }
}

}  // namespace mixprec::cuda
