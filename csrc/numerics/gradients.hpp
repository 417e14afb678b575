// Passes over any number of tensors at once: their finiteness and norm, and scaling them.
#pragma once

#include "numerics/loss_scale.hpp"
#include "ops/params/cast_quantize.hpp"

namespace mixprec {

// The tensors of a list are cut into tiles, which are numbered through the whole list.
constexpr int kTileElements = 8192;

// One tensor of a list. Its arrays are contiguous, and fp32, bf16 or fp16. python/mixprec/_training/multi_tensor.py has
// the same layout.
struct TensorEntry {
  int64_t count, first_tile;
  char* gradient;
  char* target;  // What a pass writes: unscaled gradients, a total, or the weights.
  DType gradient_type, target_type;

  MIXPREC_INLINE int64_t end_tile() const { return first_tile + ceil_div(count, kTileElements); }
};

// The last of `count` tensors that starts at or before a tile. An empty tensor is never that, unless it is the last.
template <class Tensor>
MIXPREC_INLINE int find_tensor(const Tensor* tensors, int count, int64_t tile) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (tensors[middle].first_tile <= tile ? low : high) = middle;
  }
  return low;
}

// In host memory, for both back ends.
template <class Tensor>
struct TensorList {
  const Tensor* tensors;
  int count;

  MIXPREC_INLINE int64_t tiles() const { return count ? tensors[count - 1].end_tile() : 0; }
};

// What a survey found. A word for each tensor follows it in memory: 1 if that tensor is not finite.
struct GradStats {
  double squares;  // Of the unscaled gradients; NaN if one is not finite.
  float norm;
  float unscale, clip;  // A gradient is multiplied by one and then by the other.
  bool found;           // Some gradient is not finite.

  MIXPREC_INLINE int32_t* flags() { return reinterpret_cast<int32_t*>(this + 1); }
};

// Unscales the gradients, into their float32 targets if they have any, and sums their squares in float64, where they
// are exact and cannot overflow. In a tile, element i goes to lane i % (kNormLaneBytes / its size); tile t's total goes
// to lane t % kNormLanes; each lane adds in order, and the lanes add pairwise.
constexpr int kNormLaneBytes = 4096, kNormLanes = 1024;

struct UnscaleCheckNormOp {
  TensorList<TensorEntry> list;
  const float* scale;    // The loss scale, or null.
  ScalerState* scaler;   // Is told which tensor is not finite; or null.
  int first_number;      // The scaler's or the alarm's for the first tensor.
  SkipAlarm* alarm;      // Or null.
  const double* others;  // Squares to add, such as other ranks'; or null.
  double max_norm;
  double* tile_squares;
  GradStats* stats;

  // As PyTorch takes it. A float64 quotient would round to the same float32.
  MIXPREC_INLINE float unscale() const { return scale ? 1.0f / *scale : 1.0f; }

  // A tile that is not finite leaves its tensor's number in place of its total.
  MIXPREC_INLINE void put_tile(int64_t tile, int tensor, double squares) const {
    tile_squares[tile] = magnitude_bits(squares) < Ieee<double>::kInfinity ? squares : -1.0 - tensor;
  }

  // Adds a tile to its lane, or flags its tensor and makes the lane NaN.
  MIXPREC_INLINE void take_tile(double entry, double& lane) const {
    if (entry >= 0) {
      lane += entry;
    } else {
      const int tensor = int(-1.0 - entry);
      lane = bit_cast<double>(Ieee<double>::kMagnitudeMask);
#ifdef __CUDA_ARCH__
      atomicOr(stats->flags() + tensor, 1);
#else
      stats->flags()[tensor] = 1;
#endif
    }
  }

  // After every tile has been taken.
  MIXPREC_INLINE void finalize(double squares) const {
    int bad_count = 0, last_bad = 0;
    for (int i = 0; squares != squares && i < list.count; ++i)
      if (stats->flags()[i]) ++bad_count, last_bad = first_number + i;
    if (scaler && bad_count) scaler->suspect(bad_count == 1 ? last_bad : ScalerState::kSeveral);
    if (alarm && list.count) alarm->note(bad_count, list.count, last_bad);

    if (others) squares += *others;
    const bool found = magnitude_bits(squares) >= Ieee<double>::kInfinity;
    const double norm = square_root(squares), nan = bit_cast<double>(Ieee<double>::kMagnitudeMask);
    const double clip = found ? 1.0 : min(max_norm / (norm + 1e-6), 1.0);
    *stats = {found ? nan : squares, canonicalize_nan(float(found ? nan : norm)), unscale(), float(clip), found};
  }
};

// With a stats, target = clip * gradient. Without, target = target + weight * gradient, and the targets are float32.
struct MultiTensorScaleOp {
  TensorList<TensorEntry> list;
  const GradStats* stats;
  float weight;
};

}  // namespace mixprec
