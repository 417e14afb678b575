// How each GPU's tensor cores add, as parameters. docs/reference/tensor-cores.md states the rule and its sources.
#pragma once

#include "numerics/dtype.hpp"

namespace mixprec::cpu {

enum class Gpu : int { kV100, kA100, kAda, kH100, kB200 };

struct TensorCore {
  int products_per_step;    // The products that one step adds to the running sum.
  int kept_bits;            // Fraction bits that each term keeps, counted from the largest exponent.
  int result_bits;          // Fraction bits that the sum keeps.
  int min_exponent;         // That largest exponent is raised to at least this value.
  bool widens_fp8 = false;  // fp8 operands run on the fp16 unit, where e4m3's subnormals are normal.
  // Models fp8 mma.sync on GPUs that run it on the fp16 unit. Each 32 products are summed from zero in two steps, those
  // with k % 4 < 2 first. The running sum is then added by an ordinary float32 addition.
  bool adds_sum_last = false;
};

// The V100 has no bf16 or tf32, and the caller must refuse those types for it.
constexpr TensorCore tensor_core_of(Gpu gpu, DType operands) {
  constexpr int kNoFloor = -200;
  const bool fp8 = is_fp8(operands);
  const int narrowing = operands == DType::kTf32 ? 2 : 1;
  if (fp8 && gpu == Gpu::kAda) return {16, 13, 13, kNoFloor};
  if (fp8 && gpu == Gpu::kH100) return {32, 13, 13, kNoFloor};
  if (gpu == Gpu::kV100) return {4, 23, 23, kNoFloor, fp8};
  if (gpu == Gpu::kA100 || gpu == Gpu::kAda) return {8 / narrowing, 24, 23, -132, fp8};
  return {16 / narrowing, 25, 23, -133, fp8, fp8};
}

}  // namespace mixprec::cpu
