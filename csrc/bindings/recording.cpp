#include "bindings/recording.hpp"

#include <algorithm>
#include <utility>

namespace mixprec::bindings {
namespace {

using Memory = Recording::Memory;

bool are_apart(const Memory& a, const Memory& b, int64_t distance) {
  return distance + std::get<1>(b) >= std::get<2>(a) || distance + std::get<2>(b) <= std::get<1>(a);
}

}  // namespace

// A call within a call, as from a signal handler, keeps its launches to itself.
py::object Recording::run(const py::function& call) {
  struct Restorer {
    Recording* outer;
    ~Restorer() { active = outer; }
  } const restorer{std::exchange(active, this)};
  if (restorer.outer) restorer.outer->is_whole_ = false;
  return called(call);
}

bool Recording::close(Where where, std::vector<Memory> arguments, const std::vector<Memory>& allocations) {
  arguments_ = arguments;
  std::vector<Memory>& memories = arguments;
  memories.insert(memories.end(), allocations.begin(), allocations.end());
  for (Place& place : places_) {
    if (!place.offset) continue;
    const auto home = std::ranges::find_if(memories, [&](const Memory& memory) {
      const auto [pointer, low, high] = memory;
      return int64_t(place.offset - pointer) >= low && int64_t(place.offset - pointer) < high;
    });
    if (home == memories.end()) return false;
    place = {size_t(home - memories.begin()), place.offset - std::get<0>(*home)};
  }
  return is_whole_ && where == where_.value_or(where);
}

bool Recording::fits(const Pointers& now) const {
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const Memory& a = arguments_[i];
    if (!now[i] != !std::get<0>(a)) return false;
    for (size_t j = 0; j < i; ++j) {
      const Memory& b = arguments_[j];
      const int64_t was = std::get<0>(b) - std::get<0>(a), is = now[j] - now[i];
      if (is != was && !(are_apart(a, b, was) && are_apart(a, b, is))) return false;
    }
  }
  return true;
}

void Recording::repeat(Where where, const Pointers& pointers, const NoiseTuple& noise) const {
  if (active) active->is_whole_ = false;
  Replacer replacer{where, pointers, noise, places_.data()};
  for (const auto& launch : launches_) launch(replacer);
}

}  // namespace mixprec::bindings
