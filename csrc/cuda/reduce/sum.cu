// Sums, means, norms and running sums, with the CPU's bits.
//
// A naive or Kahan sum is serial, so one thread takes each line. A pairwise sum runs the passes that
// numerics/summation.hpp plans, with the kernels of sum_rows.cu and sum_columns.cu. Passes overlap through PDL.
#include "cuda/common/fast_divmod.cuh"
#include "cuda/cuda.hpp"
#include "cuda/reduce/pairwise_sum.cuh"
#include "ops/params/dtype_checks.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 128;

// Gives one thread to each of `items` work items on each line.
struct LineItems {
  FastDivmod inner, items;
  int64_t count;

  LineItems(const SumOp& op, int64_t items) : inner(op.inner), items(items), count(op.outer * items * op.inner) {}
  LaunchShape shape() const { return {ceil_div(count, kThreads), kThreads}; }

  template <class Body>
  __device__ __forceinline__ void run(Body body) const {
    int64_t outer_index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
    if (outer_index >= count) return;
    const int64_t column = inner.divmod(outer_index), item = items.divmod(outer_index);
    body(outer_index, column, item);
  }
};

__global__ void __launch_bounds__(kThreads) serial_sum_kernel(const __grid_constant__ SumOp op, const LineItems lines) {
  lines.run([&](int64_t outer_index, int64_t column, int64_t) { serial_sum(op, outer_index, column, 0, op.length); });
}

__global__ void __launch_bounds__(kThreads)
    merge_subtrees_kernel(const __grid_constant__ SumPass scan, const LineItems groups, int64_t stride) {
  pdl_wait();
  groups.run([&](int64_t outer_index, int64_t column, int64_t group) {
    scan.adder == SumPass::kFloat
        ? merge_subtrees(scan, FloatAdder{}, outer_index, column, group, stride)
        : merge_subtrees(scan, NoinlineFormatAdder{scan.op}, outer_index, column, group, stride);
  });
}

struct Backend {
  Stream stream;

  int segment_shift(const SumPass& pass) const {
    return min(ceil_log2(pass.length), pass.op.inner == 1 ? row_shift(pass.source.type) : kColumnShift);
  }

  // A scan along rows computes its subtrees by look-back, so its first pass only clears them.
  void run(const SumPass& pass) const {
    if (pass.op.inner != 1)
      sum_columns(pass, stream);
    else if (pass.op.result == SumOp::kRunning && !pass.is_scan)
      fill_zero(pass.target.data, pass.op.outer * pass.segments() * size_of(pass.target.type), stream);
    else
      sum_rows(pass, stream);
  }

  void merge(const SumPass& scan, int64_t groups, int64_t stride) const {
    if (scan.op.inner == 1) return;
    const LineItems items(scan.op, groups);
    launch_pdl(merge_subtrees_kernel, items.shape(), stream, scan, items, stride);
  }
};

}  // namespace

void sum(const SumOp& op, Stream stream) {
  check_dtypes(op);
  if (op.method == SumOp::kPairwise && op.length > 0) return pairwise_sum(op, Backend{stream});
  const LineItems lines(op, 1);
  launch(serial_sum_kernel, lines.shape(), stream, op, lines);
}

}  // namespace mixprec::cuda
