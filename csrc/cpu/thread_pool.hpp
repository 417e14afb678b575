// The CPU back end's threads.
#pragma once

#include <cstdint>

namespace mixprec::cpu {

int get_num_threads();
void set_num_threads(int count);

// Runs task(context, i) for every i in [0, count), in any order, and returns when all are done.
// Tasks run in the default floating-point environment, whatever the caller has set. If one throws, so does this.
void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context);

// Calls body(begin, end) on consecutive ranges of `grain` items that cover [0, count).
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  const auto task = [&](int64_t i) { body(i * grain, count - i * grain < grain ? count : (i + 1) * grain); };
  run_tasks((count + grain - 1) / grain,
            [](const void* context, int64_t i) { (*static_cast<decltype(&task)>(context))(i); }, &task);
}

// Elements per task of a memory-bound operation: enough work to pay for waking a thread.
constexpr int64_t kTaskElements = 1 << 16;

}  // namespace mixprec::cpu
