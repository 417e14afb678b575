#include "cuda/gemm/tuning/table.hpp"

#include <map>
#include <mutex>
#include <unordered_map>

#include "cuda/gemm/configs.hpp"
#include "cuda/runtime/fork_safe_mutex.hpp"

namespace mixprec::cuda::gemm::tuning {
namespace {

constexpr int64_t kMostExactRows = 256, kBucketRows = 128;

ForkSafeMutex mutex;
// There is one table for each device. They are never destroyed, since a daemon thread may read them at exit.
auto& tables = *new std::map<int, std::unordered_map<std::string, Entry>>;

}  // namespace

Problem bucket_of(Problem problem) {
  if (problem.m > kMostExactRows) problem.m = round_up(problem.m, kBucketRows);
  return problem;
}

std::string problem_name(const Problem& problem) {
  std::string name;
  name.reserve(96);
  const auto add = [&](const auto&... parts) { ((name += parts), ...); };
  const auto dtype_name = [](DType type) { return kDTypeTraits[int(type)].name; };
  using std::to_string;

  const Instruction& mma = kInstructions[problem.instruction];
  const int value_bytes = size_of(mma.a) * (mma.a == DType::kFp32 ? 2 : 1);  // A float32 value has two terms.
  add(to_string(bucket_of(problem).m), 'x', to_string(problem.n), 'x', to_string(problem.k_bytes / value_bytes));
  add(' ', dtype_name(mma.a), mma.a_transposed ? ".T " : " ", dtype_name(mma.b), mma.b_transposed ? ".T" : "", " -> ",
      dtype_name(problem.output));
  switch (problem.accumulation) {
    case Accumulation::kChained: add(" chained"); break;
    case Accumulation::kPromoted: add(problem.long_partials ? " promoted-seldom" : " promoted"); break;
    case Accumulation::kBlockScaled: add(" columns_per_scale=", to_string(problem.columns_per_scale)); break;
  }
  if (problem.k_groups)
    add(" k_groups=", to_string(problem.k_groups));
  else if (problem.matrices > problem.splits)
    add(" batch=", to_string(problem.matrices / problem.splits));
  if (problem.splits > 1) add(" split_k=", to_string(problem.splits));
  if (problem.grouped) add(" groups=", to_string(problem.groups));
  if (!problem.aligned) add(" unaligned");
  if (problem.has_c) add(" +=");
  // A green context has fewer SMs than its device.
  add(" sm_", to_string(problem.gpu.capability), 'x', to_string(problem.gpu.sms));
  return name;
}

std::optional<Entry> find_entry(int device, const Problem& problem) {
  if (problem.instruction == kInstructionCount) return std::nullopt;
  const std::lock_guard lock(mutex);
  const auto table = tables.find(device);
  if (table == tables.end()) return std::nullopt;
  const auto found = table->second.find(problem_name(problem));
  return found == table->second.end() ? std::nullopt : std::optional(found->second);
}

void set_entry(int device, const std::string& name, const Entry& entry) {
  const std::lock_guard lock(mutex);
  tables[device][name] = entry;
  ++table_generation;
}

void clear_entries() {
  const std::lock_guard lock(mutex);
  tables.clear();
  ++table_generation;
}

}  // namespace mixprec::cuda::gemm::tuning
