// The list of GEMM kernels, the cost model and the index arithmetic, for tests and benchmarks. None needs a GPU.
#include "bindings/testing.hpp"
#include "cuda/gemm/heuristics.hpp"

namespace mixprec::bindings {
namespace {

using namespace cuda::gemm;
using namespace py::literals;
using Pair = std::pair<int, int>;

py::dict describe_kernel(int index, int stages) {
  const Kernel& kernel = kKernels[index];
  constexpr const char* kSums[] = {"chained", "promoted", "row-scaled", "fully-scaled"};
  return py::dict("kernel"_a = index, "family"_a = kernel.family == Family::kSm90 ? "sm90" : "sm80",
                  "sums"_a = kSums[int(kernel.sums)], "tile"_a = Pair(kernel.tile_m, kernel.tile_n),
                  "stages"_a = stages, "row_bytes"_a = kernel.row_bytes, "threads"_a = kernel.threads(),
                  "split"_a = Pair(kernel.split_m, kernel.split_n), "teams"_a = kernel.teams,
                  "shared_bytes"_a = kernel.shared_bytes());
}

py::list describe_kernels() {
  py::list kernels;
  for (int index = 0; index < kKernelCount; ++index) kernels.append(describe_kernel(index, kKernels[index].stages));
  return kernels;
}

py::list describe_plans(const ProductTuple& product, int capability, int sms) {
  py::list plans;
  for (const Plan& plan : candidate_plans(main_pass(unpack(product)), {capability, sms}))
    plans.append(py::dict(**describe_kernel(plan.kernel, plan.stages),
                          "cluster"_a = Pair(plan.order.cluster.m, plan.order.cluster.n),
                          "band"_a = plan.order.band_width, "patches"_a = plan.order.patches,
                          "wave_efficiency"_a = plan.wave_efficiency, "clocks"_a = plan.clocks));
  return plans;
}

// Where one tile of the cheapest plan lies, and the addresses at which it starts to read and write.
py::dict locate_tile(const ProductTuple& product, int capability, int sms, int patch, int rank) {
  const MatmulOp op = main_pass(unpack(product));
  const Tile tile = choose_plan(op, {capability, sms}).order.tile(op, 0, op.m, patch, rank);
  const BatchCoord& place = tile.place;
  return py::dict("place"_a = std::to_array(place.index), "row"_a = tile.row, "column"_a = tile.column, "k"_a = tile.k,
                  "depth"_a = tile.depth, "a"_a = uintptr_t(op.a.values.address(place, tile.row, tile.k)),
                  "b"_a = uintptr_t(op.b.values.address(place, tile.column, tile.k)),
                  "a_scale"_a = uintptr_t(op.a.scale_address(place, unsigned(tile.row), tile.k)),
                  "out"_a = uintptr_t(op.out.address(place, tile.row, tile.column)));
}

void force_plan(std::optional<int> kernel, Pair cluster, int stages, int band) {
  force_choice(kernel ? std::optional(Choice{*kernel, {cluster.first, cluster.second}, stages, band}) : std::nullopt);
}

}  // namespace

void bind_plans(py::module_& module) {
  module.def("gemm_kernels", describe_kernels);
  module.def("gemm_plans", describe_plans);
  module.def("gemm_tile", locate_tile);
  module.def("force_gemm_plan", force_plan, "kernel"_a, "cluster"_a = Pair(1, 1), "stages"_a = 0, "band"_a = 0);
}

}  // namespace mixprec::bindings
