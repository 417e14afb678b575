// Views whose address ranges are disjoint share nothing. Views that interleave, as a matrix's columns do, have disjoint
// ranges once addresses are taken modulo a stride. Only the views that no modulus separates are compared in pairs.
#include "ops/optim/overlap.hpp"

#include <map>
#include <numeric>

namespace mixprec::ops {
namespace {

constexpr size_t kFewViews = 3;  // So few are compared in pairs at once.
constexpr size_t kMostCommonStrides = 4;

struct Range {
  int64_t low, high;
  size_t view;
};
using Ranges = std::vector<Range>;
using Cluster = std::vector<size_t>;  // The indices of views whose ranges chain together.

void sort_by_start(Ranges& ranges) {
  std::ranges::stable_sort(ranges, {}, [](const Range& range) { return std::pair(range.low, range.high); });
}

class Searcher {
 public:
  Searcher(OpContext& ctx, std::span<const TensorView* const> views, size_t written_count)
      : ctx_(ctx), views_(views), written_count_(written_count) {}

  OverlapSearch run() {
    Cluster all(views_.size());
    std::iota(all.begin(), all.end(), 0);
    for (auto pending = clusters_of(address_ranges(all)); !pending.empty() && !search_.pair;) {
      const Cluster cluster = std::move(pending.back());
      pending.pop_back();
      if (std::ranges::min(cluster) >= written_count_) continue;
      if (const auto parts = cluster.size() > kFewViews ? split(cluster) : std::nullopt)
        pending.insert(pending.end(), parts->begin(), parts->end());
      else
        compare_pairs(cluster);
    }
    return search_;
  }

 private:
  Ranges address_ranges(const Cluster& cluster) const {
    Ranges ranges;
    ranges.reserve(cluster.size());
    for (const size_t index : cluster) {
      const auto [low, high] = views_[index]->span();
      const int64_t address = reinterpret_cast<intptr_t>(views_[index]->data);
      if (low < high) ranges.push_back({address + low, address + high, index});
    }
    return ranges;
  }

  // Each view's range modulo `modulus`. An axis whose stride is a multiple of the modulus does not widen the range.
  Ranges residue_ranges(const Cluster& cluster, int64_t modulus) const {
    Ranges ranges = address_ranges(cluster);
    int64_t reach = -modulus;
    for (auto& [low, high, index] : ranges) {
      const TensorView& view = *views_[index];
      low %= modulus;
      high = low + view.item_bytes();
      for (int axis = 0; axis < view.ndim(); ++axis)
        if (view.strides[axis] % modulus) high += std::abs(view.strides[axis]) * (view.shape[axis] - 1);
      reach = std::max(reach, high - modulus);
    }
    // The residues form a circle. It is cut at a point that no range crosses, not even a range that wraps around.
    sort_by_start(ranges);
    auto cut = ranges.begin();
    for (; cut != ranges.end() && cut->low < reach; ++cut) reach = std::max(reach, cut->high);
    if (cut == ranges.end())
      for (Range& range : ranges) range = {0, modulus, range.view};
    else
      for (auto range = ranges.begin(); range != cut; ++range) range->low += modulus, range->high += modulus;
    return ranges;
  }

  // Only the clusters of two or more views.
  std::vector<Cluster> clusters_of(Ranges ranges) {
    search_.work += ranges.size();
    sort_by_start(ranges);
    std::vector<Cluster> clusters;
    for (size_t first = 0, end; first < ranges.size(); first = end) {
      int64_t reach = ranges[first].high;
      for (end = first + 1; end < ranges.size() && ranges[end].low < reach; ++end)
        reach = std::max(reach, ranges[end].high);
      if (end == first + 1) continue;
      clusters.emplace_back();
      for (size_t i = first; i < end; ++i) clusters.back().push_back(ranges[i].view);
    }
    return clusters;
  }

  // The moduli worth trying: 0 for plain addresses, the greatest common divisor of the views' largest strides, and
  // the most common strides.
  std::vector<int64_t> moduli_for(const Cluster& cluster) const {
    std::map<int64_t, int64_t> counts;
    std::vector<int64_t> moduli;
    int64_t divisor = 0;
    for (const size_t index : cluster) {
      const TensorView& view = *views_[index];
      int64_t largest = 0;
      for (int axis = 0; axis < view.ndim(); ++axis)
        if (const int64_t stride = std::abs(view.strides[axis]); stride && view.shape[axis] > 1) {
          if (counts[stride]++ == 0) moduli.push_back(stride);
          largest = std::max(largest, stride);
        }
      divisor = std::gcd(divisor, largest);
    }
    std::ranges::stable_sort(moduli, {}, [&](int64_t stride) { return -counts[stride]; });
    moduli.resize(std::min(moduli.size(), kMostCommonStrides));
    moduli.insert(moduli.begin(), {0, divisor});
    return moduli;
  }

  // Smaller clusters, under the first modulus that gives any.
  std::optional<std::vector<Cluster>> split(const Cluster& cluster) {
    for (const int64_t modulus : moduli_for(cluster)) {
      auto parts = clusters_of(modulus ? residue_ranges(cluster, modulus) : address_ranges(cluster));
      if (parts.empty() || parts[0].size() < cluster.size()) return parts;
    }
    return std::nullopt;
  }

  void compare_pairs(const Cluster& cluster) {
    Cluster earlier, earlier_written;
    for (const size_t index : cluster) {
      const bool is_written = index < written_count_;
      for (const size_t other : is_written ? earlier : earlier_written) {
        ++search_.work;
        if (ctx_.overlaps(*views_[index], *views_[other])) return void(search_.pair = {index, other});
      }
      earlier.push_back(index);
      if (is_written) earlier_written.push_back(index);
    }
  }

  OpContext& ctx_;
  const std::span<const TensorView* const> views_;
  const size_t written_count_;
  OverlapSearch search_;
};

}  // namespace

OverlapSearch find_overlap(OpContext& ctx, std::span<const TensorView* const> views, size_t written_count) {
  return Searcher(ctx, views, written_count).run();
}

}  // namespace mixprec::ops
