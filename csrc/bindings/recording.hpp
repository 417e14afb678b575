// The launches of one call, kept so that they can run again on other arrays. See python/mixprec/_core/repeats.py.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>

#include "bindings/descriptors.hpp"

namespace mixprec::bindings {

// Calls visit(x) for each Address and NoiseTuple in a launch's arguments: all that may differ when it runs again.
template <class Value, class Visit>
void visit_variables(Value& value, Visit& visit) {
  if constexpr (std::is_same_v<Value, Address> || std::is_same_v<Value, NoiseTuple>)
    visit(value);
  else if constexpr (requires { std::tuple_size<Value>::value; })
    std::apply([&](auto&... parts) { (visit_variables(parts, visit), ...); }, value);
  else if constexpr (requires { value.has_value(); })
    value ? visit_variables(*value, visit) : void();
  else
    static_assert(std::is_arithmetic_v<Value> || std::is_same_v<Value, std::vector<int64_t>>);
}

class Recording {
 public:
  using Memory = std::tuple<uintptr_t, int64_t, int64_t>;  // A pointer, and the offsets from it that it spans.
  using Pointers = std::vector<uintptr_t>;

  static inline thread_local Recording* active = nullptr;

  // Calls `call`, and keeps the launches that it makes on this thread.
  py::object run(const py::function& call);

  template <class... Arguments>
  void add(void (*function)(Where, Arguments...), Where where, std::tuple<std::decay_t<Arguments>...> arguments) {
    is_whole_ &= where == where_.value_or(where);
    where_ = where;
    visit_variables(arguments, *this);
    launches_.push_back([function, arguments](Replacer& replacer) {
      auto replaced = arguments;
      visit_variables(replaced, replacer);
      std::apply([&](const auto&... each) { function(replacer.where, each...); }, replaced);
    });
  }

  // Limits the streams on which the launches may run again.
  void require(std::function<bool(Where)> condition) { conditions_.push_back(std::move(condition)); }
  bool suits(Where where) const {
    return std::ranges::all_of(conditions_, [&](const auto& holds) { return holds(where); });
  }

  // Ties each address to one of the memories. False if the call cannot be repeated.
  bool close(Where where, std::vector<Memory> arguments, const std::vector<Memory>& allocations);

  // Whether these arguments keep clear of each other, or lie together exactly as the recorded ones did.
  bool fits(const Pointers& arguments) const;

  // `pointers` has the arguments and then the allocations.
  void repeat(Where where, const Pointers& pointers, const NoiseTuple& noise) const;

  void operator()(Address address) { places_.push_back({kNowhere, uintptr_t(address)}); }
  // A call number on the device takes a launch of its own, which a later call may not need.
  void operator()(const NoiseTuple& noise) { is_whole_ &= std::get<Address>(noise) == Address{}; }

 private:
  static constexpr size_t kNowhere = -1;

  struct Place {
    size_t memory;
    uintptr_t offset;
  };

  struct Replacer {
    Where where;
    const Pointers& pointers;
    const NoiseTuple& noise;
    const Place* next;

    void operator()(NoiseTuple& old) const { old = noise; }
    void operator()(Address& old) {
      const Place place = *next++;
      old = Address(place.offset + (place.memory == kNowhere ? 0 : pointers[place.memory]));
    }
  };

  std::optional<Where> where_;
  bool is_whole_ = true;
  std::vector<Memory> arguments_;
  std::vector<Place> places_;
  std::vector<std::function<bool(Where)>> conditions_;
  std::vector<std::function<void(Replacer&)>> launches_;
};

// Binds a function that queues work. Every such function goes through here, or a recording would lack it.
template <class... Arguments>
void def_launch(py::module_& module, const char* name, void (*function)(Where, Arguments...)) {
  module.def(
      name,
      [function](Where where, Arguments... arguments) {
        if (Recording::active) Recording::active->add(function, where, {arguments...});
        function(where, arguments...);
      },
      WithoutGil());
}

}  // namespace mixprec::bindings
