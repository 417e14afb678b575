// Results of a pure function, kept for the next call. Each thread has its own, so there is no lock.
#pragma once

#include <string_view>
#include <type_traits>
#include <unordered_map>

namespace mixprec::cuda {

// It starts afresh once it holds kCapacity results.
template <class Key, class Value, size_t kCapacity>
class Memo {
 public:
  // `compute` sees only the key, so nothing that the result depends on can be left out of it.
  Value get(const Key& key, Value (*compute)(const Key&)) {
    if (const auto found = values_.find(key); found != values_.end()) return found->second;
    if (values_.size() == kCapacity) values_.clear();
    return values_.emplace(key, compute(key)).first->second;
  }

 private:
  static_assert(std::has_unique_object_representations_v<Key>, "padding would be compared too");

  struct ByBytes {
    static std::string_view bytes(const Key& key) { return {reinterpret_cast<const char*>(&key), sizeof key}; }
    size_t operator()(const Key& key) const { return std::hash<std::string_view>()(bytes(key)); }
    bool operator()(const Key& first, const Key& second) const { return bytes(first) == bytes(second); }
  };

  std::unordered_map<Key, Value, ByBytes, ByBytes> values_;
};

}  // namespace mixprec::cuda
