// Many callers at once on the CPU back end's pool, for ThreadSanitizer. .ci/sanitize builds and runs it.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cpu/thread_pool.hpp"

using namespace mixprec::cpu;

// Plain writes and reads: only the pool orders them.
bool runs_each_task_once(int count) {
  std::vector<int> runs(count);
  parallel_for(count, 3, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++runs[i];
  });
  return std::ranges::count(runs, 1) == count;
}

bool passes_on_a_failure(int count) try {
  parallel_for(count, 1, [](int64_t begin, int64_t) {
    if (begin % 5 == 0) throw std::range_error("a task failed");
  });
  return false;
} catch (const std::range_error&) {
  return true;
}

int main() {
  std::atomic<int> faults = 0;
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 4; ++caller)
    callers.emplace_back([&, caller] {
      for (int round = 0; round < 5000; ++round) {
        if (round % 100 == caller) set_num_threads(1 + round / 100 % 8);
        faults += !runs_each_task_once(round % 700) + !passes_on_a_failure(1 + round % 40);
      }
    });
  for (std::thread& caller : callers) caller.join();
  std::printf("%d faults\n", faults.load());
  return faults != 0;
}
