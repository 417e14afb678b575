// Counts the updates that are not zero, and those of them that rounding the weight would lose.
#include "cpu/kernel_table.hpp"
#include "cpu/runtime/atomics.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "cpu/simd/vec_io.hpp"
#include "numerics/stats.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

void lost_updates(const LostUpdatesOp& op) {
  WideTypes::visit(op.weights.type, [&]<DType kWeight>() {
    WideTypes::visit(op.updates.type, [&]<DType kUpdate>() {
      parallel_for(op.count, kTaskElements, [&](int64_t i, int64_t end) {
        const ValueRule to = op.to;
        const auto weights = [&] { return op.weights.data + i * size_of(kWeight); };
        const auto updates = [&] { return op.updates.data + i * size_of(kUpdate); };
        I32 nonzero = {}, lost = {};
        const auto add = [&](F32 weight, F32 update) MIXPREC_INLINE_LAMBDA {
          nonzero -= update != 0, lost -= is_lost(weight, update, to);  // True is -1 in a vector.
        };
        for (; i + kLanes <= end; i += kLanes) add(load_values<kWeight>(weights()), load_values<kUpdate>(updates()));
        add(load_partial_values<kWeight>(weights(), end - i), load_partial_values<kUpdate>(updates(), end - i));

        UpdateCounts counts{};
        for (int lane = 0; lane < kLanes; ++lane) counts.nonzero += nonzero[lane], counts.lost += lost[lane];
        atomic_add(op.counts->nonzero, counts.nonzero);
        atomic_add(op.counts->lost, counts.lost);
      });
    });
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
