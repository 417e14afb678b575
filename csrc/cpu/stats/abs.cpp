// The absolute value of any dtype, computed by clearing sign bits.
#include "cpu/kernel_table.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "cpu/simd/vec_io.hpp"
#include "numerics/stats.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

void elementwise_abs(const AbsOp& op) {
  StoredTypes::require(op.source.type);
  const uint64_t upper = magnitude_mask(op.source.type), lower = op.source.type == DType::kFp64 ? ~0u : upper;
  const auto clear_signs = [mask = I32(splat<U64>(upper << 32 | lower))](const char* from, QuadWriter writer, int64_t) {
    writer.put(0, load<I32>(from) & mask);
  };
  parallel_for(op.count * size_of(op.source.type), 4 * kTaskElements, [&](int64_t begin, int64_t end) {
    map_quads<1, 1>(op.source.data + begin, op.target + begin, end - begin, false, clear_signs);
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
