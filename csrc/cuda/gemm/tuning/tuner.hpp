// Runs the search for each problem that a program meets while tuning is on. It has no CUDA in it.
//
// A call queues the trials of one phase and returns without waiting. A later call for the same problem finds them done,
// puts the winner in the table, and queues the next phase. Tuning is on for the whole process, because PyTorch runs the
// backward pass on threads of its own.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "cuda/gemm/tuning/search.hpp"

namespace mixprec::cuda::gemm::tuning {

// The trials of one phase, which have been queued.
class Trials {
 public:
  virtual ~Trials() = default;
  virtual bool is_done() const = 0;
  virtual void wait() const = 0;
  virtual Measurements read() const = 0;
};

// It is called with no lock held.
using QueueTrials = std::function<std::unique_ptr<Trials>(const std::vector<Plan>& candidates, int rounds)>;

struct Effort {
  int tiles;    // The `count` of tile_candidates.
  int samples;  // Of each candidate, in each half of a phase.
};

struct PhaseResult {
  int device;
  std::string problem_name;
  int phases;  // The number that have run, with this one.
  std::vector<Plan> candidates;
  Verdict verdict;
};

// The number of calls to begin_tuning that end_tuning has not yet matched.
inline std::atomic<int> open_blocks;

void begin_tuning(Effort effort);

// Waits for the trials that are under way. Returns the phases that have ended since the last call, in order.
std::vector<PhaseResult> end_tuning();

// Advances the search for one problem. With an empty `queue_trials` it only takes in the trials that are done.
void tune(int device, const Problem& problem, const QueueTrials& queue_trials);

}  // namespace mixprec::cuda::gemm::tuning
