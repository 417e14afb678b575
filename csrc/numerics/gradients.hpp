// Multi-tensor passes over gradients: unscaling, checking for infinities and NaN, taking the norm, and scaling.
#pragma once

#include "numerics/loss_scale.hpp"
#include "ops/params/cast_quantize.hpp"

namespace mixprec {

// The tensors of a list are cut into tiles, which are numbered through the whole list.
constexpr int kTileElements = 8192;

// One tensor of a list. Its arrays are contiguous, and fp32, bf16 or fp16.
struct TensorEntry {
  int64_t count, first_tile;
  char* gradient;
  char* target;  // What a pass writes: unscaled gradients, a total, or the weights.
  DType gradient_type, target_type;

  MIXPREC_INLINE int64_t end_tile() const { return first_tile + ceil_div(count, kTileElements); }
};

// Returns the index of the tensor that holds a tile: the last one that starts at or before it.
template <class Tensor>
MIXPREC_INLINE int find_tensor(const Tensor* tensors, int count, int64_t tile) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (tensors[middle].first_tile <= tile ? low : high) = middle;
  }
  return low;
}

// The list is in host memory, for both back ends.
template <class Tensor>
struct TensorList {
  const Tensor* tensors;
  int count;

  MIXPREC_INLINE int64_t tiles() const { return count ? tensors[count - 1].end_tile() : 0; }
};

// The result of unscale_check_norm. In memory a flag for each tensor follows it, which is 1 if that tensor is not
// finite.
struct GradStats {
  double squares;  // The sum of the squares of the unscaled gradients. It is NaN if a gradient is not finite.
  float norm;
  float unscale, clip;  // A gradient is multiplied by `unscale` and then by `clip`.
  bool found;           // Some gradient is not finite.

  MIXPREC_INLINE int32_t* flags() { return reinterpret_cast<int32_t*>(this + 1); }
};

// UnscaleCheckNormOp unscales the gradients, into their float32 targets if they have any, and sums their squares in
// float64, where the squares are exact and cannot overflow.
//
// Both back ends add in this order. Within a tile, element i goes to lane i % (kNormLaneBytes / element size). The
// total of tile t goes to lane t % kNormLanes. In both steps each lane adds in order, and the lanes then add pairwise.
constexpr int kNormLaneBytes = 4096, kNormLanes = 1024;

struct UnscaleCheckNormOp {
  TensorList<TensorEntry> list;
  const float* scale;    // The loss scale, or null.
  ScalerState* scaler;   // The scaler to tell which tensor is not finite, or null.
  int first_number;      // The index by which the scaler or the alarm knows the list's first tensor.
  SkipAlarm* alarm;      // The alarm to tell, or null.
  const double* others;  // A sum of squares to add, such as that of other ranks, or null.
  double max_norm;
  double* tile_squares;
  GradStats* stats;

  // The reciprocal is taken as PyTorch takes it. A float64 quotient would round to the same float32.
  MIXPREC_INLINE float unscale() const { return scale ? 1.0f / *scale : 1.0f; }

  // Stores a tile's sum of squares. A tile that is not finite stores -1 - tensor instead, to name its tensor.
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

  // Writes the GradStats and informs the scaler and the alarm. It runs once, after take_tile has seen every tile.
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

// If `stats` is given, target = clip * gradient. Otherwise target += weight * gradient, which is formed in float32 and
// rounded once to the target's dtype.
struct MultiTensorScaleOp {
  TensorList<TensorEntry> list;
  const GradStats* stats;
  float weight;
  Rounding rounding = Rounding::kNearest;
  const PhiloxState* philox = nullptr;  // On the host, one for each tensor, unless the rounding is to nearest.
};

}  // namespace mixprec
