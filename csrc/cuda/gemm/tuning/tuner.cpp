#include "cuda/gemm/tuning/tuner.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "cuda/gemm/tuning/table.hpp"
#include "cuda/runtime/fork_safe_mutex.hpp"

namespace mixprec::cuda::gemm::tuning {
namespace {

using Key = std::pair<int, std::string>;  // A device and a problem's name.

struct Phase {
  int number;  // From 1.
  std::vector<Plan> candidates;
  std::shared_ptr<const Trials> trials;  // Null while a thread is queueing them.
};

struct State {
  Effort effort;
  std::map<Key, Phase> running;
  std::vector<PhaseResult> results;
};

ForkSafeMutex mutex;
auto& state = *new State;  // It is never destroyed, since its events would outlive CUDA.

// Needs the lock. If reading the trials fails, the phase is dropped.
void conclude(const Key& key) {
  const Phase phase = std::move(state.running.extract(key).mapped());
  const Verdict verdict = judge(phase.trials->read());
  const auto& [device, name] = key;
  set_entry(device, name,
            {choice_of(phase.candidates[verdict.winner]), phase.number, choice_of(phase.candidates[verdict.fastest])});
  state.results.push_back({device, name, phase.number, phase.candidates, verdict});
}

// Needs the lock.
std::optional<Phase> next_phase(int device, const Problem& problem) {
  std::optional<Entry> entry = find_entry(device, problem);
  if (entry && !entry->fastest && !plan_of(problem, entry->choice)) entry.reset();  // Its file was damaged.
  if (!entry || entry->phases <= 0)
    return Phase{1, tile_candidates(problem, state.effort.tiles, entry ? std::optional(entry->choice) : std::nullopt)};
  if (entry->phases < kPhases) return Phase{2, variant_candidates(problem, entry->fastest.value_or(entry->choice))};
  return std::nullopt;
}

}  // namespace

void begin_tuning(Effort effort) {
  const std::lock_guard lock(mutex);
  state.effort = effort;
  ++open_blocks;
}

std::vector<PhaseResult> end_tuning() {
  std::unique_lock lock(mutex);
  --open_blocks;
  for (const auto& [key, phase] : std::map(state.running)) {
    if (!phase.trials) continue;
    lock.unlock();
    phase.trials->wait();
    lock.lock();
    // Another thread may have concluded the phase meanwhile.
    const auto found = state.running.find(key);
    if (found != state.running.end() && found->second.trials == phase.trials) conclude(key);
  }
  return std::exchange(state.results, {});
}

void tune(int device, const Problem& problem, const QueueTrials& queue_trials) {
  const Key key{device, problem_name(problem)};
  std::unique_lock lock(mutex);
  if (const auto found = state.running.find(key); found != state.running.end()) {
    if (!found->second.trials || !found->second.trials->is_done()) return;
    conclude(key);
  }
  const std::optional<Phase> phase = queue_trials ? next_phase(device, problem) : std::nullopt;
  if (!phase) return;

  state.running[key] = *phase;  // This keeps other threads from starting the same phase.
  const int rounds = 2 * state.effort.samples;
  lock.unlock();
  try {
    auto trials = queue_trials(phase->candidates, rounds);
    lock.lock();
    state.running[key].trials = std::move(trials);
  } catch (const std::exception&) {
    lock.lock();
    state.running.erase(key);
    throw;
  }
}

}  // namespace mixprec::cuda::gemm::tuning
