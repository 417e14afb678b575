// Which plans the tuner tries, in what order, and which of them wins. These are pure functions with no CUDA in them.
//
// A search has two phases. The first tries tiles and cluster shapes, and the second tries other stages and raster
// widths for the fastest of those. In both, candidate 0 is the cost model's plan, and each phase has a verdict of its
// own, so a search that is cut short still has a result.
#pragma once

#include <optional>
#include <vector>

#include "cuda/gemm/heuristics.hpp"

namespace mixprec::cuda::gemm::tuning {

constexpr int kPhases = 2;

// The cost model's `count` cheapest plans, the cheapest plan of each other kernel that comes close, and `known`.
std::vector<Plan> tile_candidates(const Problem& problem, int count, const std::optional<Choice>& known);

// The cost model's plan, `fastest`, and the variants of `fastest`.
std::vector<Plan> variant_candidates(const Problem& problem, const Choice& fastest);

// The order of the candidates in one round. It is shuffled, since a kernel's speed depends on the one that ran before.
std::vector<int> round_order(int candidates, int round);

struct Measurements {
  std::vector<uint64_t> checksums;          // Of each candidate's output.
  std::vector<std::vector<double>> rounds;  // In each round, the seconds that each candidate took.
};

struct Verdict {
  int fastest, winner;  // The winner is the fastest candidate if that is fast enough, and otherwise candidate 0.
  double speedup;       // Of the winner over candidate 0.
  std::vector<double> seconds;
  std::vector<bool> has_same_bits;  // As candidate 0. A candidate that does not is never the fastest.
};

// The first half of the rounds finds the fastest candidate. The least of many noisy times is biased low, so only the
// second half decides whether that candidate beats candidate 0.
Verdict judge(const Measurements& measurements);

}  // namespace mixprec::cuda::gemm::tuning
