// The cost rule of the widening GEMM, and its choice of tile and stages.
#include <algorithm>
#include <bit>
#include <numeric>

#include "cuda/arch.hpp"
#include "cuda/gemm/launchers.hpp"
#include "cuda/gemm/tensor_map.hpp"
#include "cuda/gemm/widening/layout.hpp"

namespace mixprec::cuda::gemm::widening {
namespace {

// The smallest tile that holds a matrix's rows, or a smaller one while that leaves no SM with two CTAs. Groups are
// uneven, so their tile has room for twice the mean.
int choose_tile_m(const MatmulOp& op, int sms) {
  if (forced.tile_m) return std::clamp<int>(std::bit_ceil(unsigned(forced.tile_m)), kMinTileM, kMaxTileM);
  const int64_t rows = op.groups.ends ? std::min(op.m, ceil_div(2 * op.m, op.groups.count)) : op.m;
  int tile_m = std::bit_ceil(unsigned(std::clamp<int64_t>(rows, kMinTileM, kMaxTileM)));
  while (tile_m > kMinTileM && make_order(op, tile_m / 2, kTileN, {}, sms).cluster_tiles <= sms) tile_m /= 2;
  return tile_m;
}

// A single wave takes all of each SM's smem, which keeps the most bytes in flight and the CTAs on separate SMs. With
// more CTAs, two share an SM, so that one's start and end hide under the other's mainloop.
int choose_stages(Tile tile, int ctas, const Context& context) {
  const auto stages_for = [&](int ctas_per_sm) {
    return std::min((smem_bytes_per_cta(context.device, ctas_per_sm) - kFirstStage) / tile.stage_bytes(), kMaxStages);
  };
  if (forced.stages) return std::clamp(forced.stages, 2, stages_for(1));
  return stages_for(ctas > context.sms && tile.teams == 1 && stages_for(2) >= kProducerWarps ? 2 : 1);
}

}  // namespace

bool takes_blocks(const QuantFormat& format, int64_t block_k) {
  return format.scale == ScaleType::kFp32 ? block_k % kPairK == 0 : block_k == format.block_columns;
}

// On an H100, by weights of 7168 x 16384, the kernels take 68 us for each kMaxTileM rows, and panels 210 to 250 us for
// up to 256 rows. Older GPUs have less memory bandwidth for each SM or slower tensor cores, and either favours the
// kernels.
bool beats_panels(int64_t rows) {
  return !forced.panel_bytes && (forced.tile_m || forced.stages || rows <= 3 * kMaxTileM);
}

void matmul(const MatmulOp& op, const Weights& weights, int capability, Stream stream) {
  WideTypes::require(op.out.type);  // The epilogue branches on these dtypes at run time.
  if (op.bias.data) WideTypes::require(op.bias.type);
  const QuantFormat& format = kQuantFormats[int(weights.scheme)];
  const Context context = context_of(stream);

  // The scales are part of the widened weights, so no epilogue may apply them again.
  MatmulOp unscaled = op;
  unscaled.b.scales = {};
  Arguments arguments{.op = main_pass(unscaled), .weights = weights, .scale_type = format.scale};
  arguments.op.b.scales = op.b.scales;
  arguments.op.accumulation = Accumulation::kBlockScaled;

  Tile tile{format.code, choose_tile_m(arguments.op, context.sms)};
  while (kFirstStage + 2 * tile.stage_bytes() > smem_bytes_per_cta(context.device, 1)) tile.m /= 2;
  arguments.order = make_order(arguments.op, tile.m, kTileN, {}, context.sms);
  arguments.order.raster_width = 1;  // The tiles that share weights run together.
  // Two CTAs on an SM hide each other's stalls as well as a relay does.
  const bool wants_relay = forced.teams ? forced.teams > 1 : arguments.order.cluster_tiles <= context.sms;
  tile.teams = wants_relay && tile.can_relay() ? 2 : 1;
  // Teams free their stages out of step with each other. If both used one stage, a producer could get two phases ahead
  // of its barrier, which parity cannot show.
  arguments.stages = choose_stages(tile, arguments.order.cluster_tiles, context) / tile.teams * tile.teams;
  // A split of K may begin at any multiple of kScaleBlockK, and a slot must not straddle two blocks.
  arguments.slot_shift = std::countr_zero(unsigned(ceil_div(std::gcd(weights.block_k, kScaleBlockK), kPairK)));
  arguments.uses_tma = arch_of(capability).has_tma;
  if (arguments.uses_tma)
    arguments.codes = make_tensor_map(stream.device, arguments.op, op.b.values,
                                      {op.n, ceil_div(op.k, format.codes_per_byte())}, kTileN, kStageRowBytes);

  DTypeList<DType::kBf16, DType::kFp16>::visit(
      op.a.values.type, [&]<DType kType>() { launch_kernel<kType>(arguments, tile, context, stream); });
  if (op.k_per_split) split_k_reduce(unscaled, stream);
}

}  // namespace mixprec::cuda::gemm::widening
