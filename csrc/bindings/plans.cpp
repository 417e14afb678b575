// The list of GEMM kernels, the cost model and the index arithmetic, for tests and benchmarks. None needs a GPU.
#include "bindings/descriptors.hpp"
#include "cuda/gemm/heuristics.hpp"

namespace mixprec::bindings {
namespace {

using namespace cuda::gemm;
using namespace py::literals;
using Pair = std::pair<int, int>;

py::dict describe_kernel(int index, int stages) {
  const KernelConfig& kernel = kKernels[index];
  constexpr const char* kAccumModes[] = {"chained", "promoted", "block-scaled-1d2d", "block-scaled-1d1d"};
  return py::dict("kernel"_a = index, "family"_a = kernel.family == Family::kSm90 ? "sm90" : "sm80",
                  "accum_mode"_a = kAccumModes[int(kernel.accum_mode)], "tile"_a = Pair(kernel.tile_m, kernel.tile_n),
                  "stages"_a = stages, "tile_k_bytes"_a = kernel.tile_k_bytes, "threads"_a = kernel.threads(),
                  "atom_layout"_a = Pair(kernel.atoms_m, kernel.atoms_n), "ping_pong"_a = kernel.ping_pong,
                  "smem_bytes"_a = kernel.smem_bytes());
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
                          "raster_width"_a = plan.order.raster_width, "cluster_tiles"_a = plan.order.cluster_tiles,
                          "wave_efficiency"_a = plan.wave_efficiency, "clocks"_a = plan.clocks));
  return plans;
}

// Where one tile of the cheapest plan lies, and the addresses at which it starts to read and write.
py::dict locate_tile(const ProductTuple& product, int capability, int sms, int cluster_tile, int rank) {
  const MatmulOp op = main_pass(unpack(product));
  const WorkTile tile = choose_plan(op, {capability, sms}).order.tile(op, 0, op.m, cluster_tile, rank);
  const BatchCoord& batch_coord = tile.batch_coord;
  return py::dict("batch_coord"_a = std::to_array(batch_coord.index), "row"_a = tile.row, "column"_a = tile.column,
                  "k"_a = tile.k, "k_size"_a = tile.k_size,
                  "a"_a = uintptr_t(op.a.values.address(batch_coord, tile.row, tile.k)),
                  "b"_a = uintptr_t(op.b.values.address(batch_coord, tile.column, tile.k)),
                  "a_scale"_a = uintptr_t(op.a.scale_address(batch_coord, unsigned(tile.row), tile.k)),
                  "out"_a = uintptr_t(op.out.address(batch_coord, tile.row, tile.column)));
}

void force_plan(std::optional<int> kernel, Pair cluster, int stages, int raster_width) {
  force_choice(kernel ? std::optional(Choice{*kernel, {cluster.first, cluster.second}, stages, raster_width})
                      : std::nullopt);
}

}  // namespace

void bind_plans(py::module_& module) {
  module.def("gemm_kernels", describe_kernels);
  module.def("gemm_plans", describe_plans);
  module.def("gemm_tile", locate_tile);
  module.def("force_gemm_plan", force_plan, "kernel"_a, "cluster"_a = Pair(1, 1), "stages"_a = 0, "raster_width"_a = 0);
}

}  // namespace mixprec::bindings
