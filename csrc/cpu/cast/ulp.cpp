// The unit in the last place of each element, in a given format.
#include "cpu/kernel_table.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "cpu/simd/vec_io.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

void ulp(const UlpOp& op) {
  StoredTypes::visit(op.source.type, [&]<DType kSource>() {
    constexpr int kSourceBytes = size_of(kSource), kTargetBytes = max(kSourceBytes, 4);
    const auto ulp_quad = [format = op.format](const char* from, QuadWriter writer, int64_t) {
      for (int v = 0; v < kQuadElements * kTargetBytes / kVectorBytes; ++v) {
        if constexpr (kSource == DType::kFp64)
          writer.put(v, I32(unit_in_last_place(load<F64>(from + v * kVectorBytes), format)));
        else
          writer.put(v, I32(unit_in_last_place(load_values<kSource>(from + v * kLanes * kSourceBytes), format)));
      }
    };
    parallel_for(op.count, kTaskElements, [&](int64_t begin, int64_t end) {
      map_quads<kSourceBytes, kTargetBytes>(op.source.data + begin * kSourceBytes, op.target + begin * kTargetBytes,
                                            end - begin, false, ulp_quad);
    });
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
