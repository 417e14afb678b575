// The list of GEMM kernels, the cost model and the index arithmetic, for tests and benchmarks. None needs a GPU.
#include <algorithm>

#include "bindings/testing.hpp"
#include "cuda/gemm/families.hpp"
#include "cuda/gemm/plan_cache.hpp"
#include "cuda/gemm/widening/widening.hpp"

namespace mixprec::bindings {
namespace {

using namespace cuda::gemm;
using namespace py::literals;
using Pair = std::pair<int, int>;

// For each GPU family that runs this kernel, the number of mainloops that its code should hold.
template <class Family>
py::dict count_mainloops(const typename Family::Config& config) {
  py::dict counts;
  for (const cuda::ArchSpec* arch : cuda::kArchSpecs) {
    if (arch->gemm_family != Family::kName) continue;
    const auto has_mainloop = [&](Instruction each) { return config.has_mainloop_for(each, arch->has_fp8_mma); };
    counts[arch->name] = std::ranges::count_if(kInstructions, has_mainloop) * config.loops_per_instruction();
  }
  return counts;
}

py::dict describe_kernel(int kernel) {
  py::dict description;
  Families::visit_kernel(kernel, [&]<class Family>(int index) {
    const auto& config = Family::kKernels[index];
    py::list clusters;
    for (const Cluster cluster : Family::kClusters) clusters.append(Pair(cluster.m, cluster.n));
    description = py::dict(
        "kernel"_a = kernel, "name"_a = kernel_name(kernel), "family"_a = Family::kName, "index"_a = index,
        "accum_mode"_a = kAccumModeNames[int(config.accum_mode)], "tile"_a = Pair(config.tile_m, config.tile_n),
        "stages"_a = config.stages, "min_stages"_a = Family::min_stages(config), "tile_k_bytes"_a = config.tile_k_bytes,
        "threads"_a = config.threads(), "atom_layout"_a = Pair(config.atoms_m, config.atoms_n),
        "ping_pong"_a = config.tiles_in_flight() > 1, "smem_bytes"_a = config.smem_bytes(), "clusters"_a = clusters,
        "can_balance"_a = Family::can_balance(config), "defers_stores"_a = Family::defers_stores(config),
        "long_partials"_a = Family::supports_long_partials(config), "mainloops"_a = count_mainloops<Family>(config));
  });
  return description;
}

// Every kernel, or those that a GPU of this compute capability can run.
py::list describe_kernels(std::optional<int> capability) {
  py::list kernels;
  for (int kernel = 0; kernel < Families::kKernelCount; ++kernel)
    Families::visit_kernel(kernel, [&]<class Family>(int index) {
      if (!capability || (cuda::arch_of(*capability).gemm_family == Family::kName &&
                          Family::rates(*capability).ctas_that_fit(Family::kKernels[index].smem_bytes())))
        kernels.append(describe_kernel(kernel));
    });
  return kernels;
}

py::dict describe_plan(const Plan& plan) {
  py::dict description = describe_kernel(plan.kernel);
  description["stages"] = plan.stages;
  description["cluster"] = Pair(plan.order.cluster.m, plan.order.cluster.n);
  description["raster_width"] = plan.order.raster_width;
  description["balanced"] = plan.balanced;
  description["cluster_tiles"] = plan.order.cluster_tiles;
  description["wave_efficiency"] = plan.wave_efficiency;
  description["clocks"] = plan.clocks;
  return description;
}

py::list describe_plans(const ProductTuple& product, int capability, int sms) {
  py::list plans;
  for (const Plan& plan : candidate_plans(problem_of(main_pass(unpack(product)), {capability, sms})))
    plans.append(describe_plan(plan));
  return plans;
}

// Where one tile of the cheapest plan lies, and the addresses at which it starts to read and write.
py::dict locate_tile(const ProductTuple& product, int capability, int sms, int cluster_tile, int rank) {
  const MatmulOp op = main_pass(unpack(product));
  const WorkTile tile = choose_plan(op, {capability, sms}).order.tile(op, 0, op.m, cluster_tile, rank);
  const BatchCoord& batch_coord = tile.batch_coord;
  return py::dict("batch_coord"_a = std::to_array(batch_coord.index), "row"_a = tile.row, "column"_a = tile.column,
                  "k"_a = tile.range.first, "k_size"_a = tile.range.size,
                  "a"_a = uintptr_t(op.a.values.address(batch_coord, tile.row, tile.range.first)),
                  "b"_a = uintptr_t(op.b.values.address(batch_coord, tile.column, tile.range.first)),
                  "a_scale"_a = uintptr_t(op.a.scale_address(batch_coord, unsigned(tile.row), tile.range.first)),
                  "out"_a = uintptr_t(op.out.address(batch_coord, tile.row, tile.column)));
}

void force_plan(std::optional<int> kernel, Pair cluster, int stages, int raster_width, bool balanced) {
  force_choice(kernel ? std::optional(Choice{*kernel, {cluster.first, cluster.second}, stages, raster_width, balanced})
                      : std::nullopt);
}

void force_widening(int tile_m, int stages, int64_t panel_bytes, int teams) {
  widening::forced = {tile_m, stages, panel_bytes, teams};
}

}  // namespace

void bind_plans(py::module_& module) {
  module.def("gemm_kernels", describe_kernels, "capability"_a = py::none());
  module.def("gemm_plans", describe_plans);
  module.def("gemm_tile", locate_tile);
  module.def("force_gemm_plan", force_plan, "kernel"_a, "cluster"_a = Pair(1, 1), "stages"_a = 0, "raster_width"_a = 0,
             "balanced"_a = false);
  module.def("force_widening", force_widening, "tile_m"_a = 0, "stages"_a = 0, "panel_bytes"_a = 0, "teams"_a = 0);
}

}  // namespace mixprec::bindings
