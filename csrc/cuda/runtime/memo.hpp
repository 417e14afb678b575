// A cache of a pure function's results. It has no lock, so make it thread_local.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <string_view>
#include <type_traits>
#include <vector>

namespace mixprec::cuda {

// A hash table with open addressing, which empties itself when it holds kCapacity results. A program whose shapes keep
// changing misses at every call, so a miss must be cheap: once the table has grown, a miss allocates nothing.
template <class Key, class Value, size_t kCapacity>
class Memo {
 public:
  // `compute` sees only the key, so nothing that the result depends on can be left out of the key. It must not use this
  // Memo itself.
  Value get(const Key& key, Value (*compute)(const Key&)) {
    const size_t home = std::hash<std::string_view>()({reinterpret_cast<const char*>(&key), sizeof key}) % kSlots;
    size_t slot = home;
    for (; slots_[slot] != kEmpty; slot = (slot + 1) % kSlots)
      if (const Entry& entry = entries_[slots_[slot] - 1]; memcmp(&entry.key, &key, sizeof key) == 0)
        return entry.value;

    if (entries_.size() == kCapacity) {
      entries_.clear();
      slots_.assign(kSlots, kEmpty);
      slot = home;
    }
    entries_.push_back({compute(key), key});
    slots_[slot] = entries_.size();
    return entries_.back().value;
  }

 private:
  static_assert(std::has_unique_object_representations_v<Key>, "padding would be compared too");
  static_assert(kCapacity <= UINT16_MAX);

  // At most a quarter of the slots are in use, so that a miss seldom has to compare keys.
  static constexpr size_t kSlots = 4 * kCapacity;
  static constexpr uint16_t kEmpty = 0;

  struct Entry {
    Value value;
    Key key;
  };

  std::vector<Entry> entries_;
  std::vector<uint16_t> slots_ = std::vector<uint16_t>(kSlots, kEmpty);  // Each is kEmpty, or 1 + an index in entries_.
};

}  // namespace mixprec::cuda
