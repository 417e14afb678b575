// The plans that tuning has chosen, which all threads share. Python loads them from disk and saves them.
#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "cuda/gemm/heuristics.hpp"

namespace mixprec::cuda::gemm::tuning {

// Above 256 rows, the problems that have as many 128-row tiles share an entry. This is the one that stands for them
// all.
Problem bucket_of(Problem problem);

// The name under which a problem's plan is kept, such as "4096x7168x2048 bf16 bf16.T -> fp32 chained += sm_90x132".
// It means the same in every build.
std::string problem_name(const Problem& problem);

struct Entry {
  Choice choice;  // It is only a hint, since it may come from a file. plan_of says whether it can run a problem.
  int phases;     // How many phases of the search have run on this machine. It is 0 for a plan that was shipped.
  // The fastest candidate of the last phase, even if it did not win by enough. An entry from a file has none.
  std::optional<Choice> fastest;
};

std::optional<Entry> find_entry(int device, const Problem& problem);
void set_entry(int device, const std::string& name, const Entry& entry);
void clear_entries();

// It changes whenever the table does, so a thread can tell that the plans which it has cached are out of date.
inline std::atomic<unsigned> table_generation;

}  // namespace mixprec::cuda::gemm::tuning
