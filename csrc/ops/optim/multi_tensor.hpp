// Multi-tensor apply: one kernel launch handles a whole list of arrays. This file checks such lists and lays them out.
#pragma once

#include <functional>

#include "numerics/gradients.hpp"
#include "ops/context.hpp"

namespace mixprec::ops {

// An argument that is a list or a dict of arrays, all in one library and on one device.
struct ListArgument {
  std::vector<TensorView> views;
  std::function<std::string(size_t)> label;  // Such as "grads['w']". It is slow, so only an error calls it.
};

void check_floats(OpContext& ctx, const ListArgument& arrays);
// Both lists have the same length.
void check_shapes(OpContext& ctx, const ListArgument& arrays, const ListArgument& models);

// For arrays that are changed in place.
constexpr std::initializer_list<DType> kWideTypes = {DType::kFp32, DType::kBf16, DType::kFp16};
void check_written_types(OpContext& ctx, const ListArgument& arrays, std::initializer_list<DType> allowed = kWideTypes);
void check_writable(OpContext& ctx, const ListArgument& arrays);

// Whether a written array shares memory with any other array. `check_apart` raises if so, and appends `hint`.
bool any_overlap(OpContext& ctx, const ListArgument& written, const ListArgument& read = {});
void check_apart(OpContext& ctx, const ListArgument& written, const ListArgument& read = {},
                 std::string_view hint = "");

// The entries of a TensorList. An array that is not dense goes through scratch memory, which `deliver` copies back.
class StagedList {
 public:
  enum GradientUse { kRead, kReadFromCopies, kWrittenInPlace };

  // `targets` is empty, or has an array for each gradient. Gradients that are written in place are their own targets.
  StagedList(OpContext& ctx, const std::vector<TensorView>& gradients, const std::vector<TensorView>& targets,
             GradientUse use = kRead);

  OpContext& ctx() const { return ctx_; }
  const std::vector<TensorEntry>& entries() const { return entries_; }
  std::vector<TensorEntry> entries_without_targets() const;

  // These run no Python code, so Ctrl-C cannot come between a kernel and the delivery of its results.
  void deliver_targets() const;
  void deliver_gradients() const;

 private:
  struct Staged {
    TensorView scratch, array;
  };

  OpContext& ctx_;
  std::vector<TensorEntry> entries_;
  std::vector<Staged> staged_targets_, staged_gradients_;
};

template <class Entry>
TensorList<Entry> list_of(const std::vector<Entry>& entries) {
  return {entries.data(), int(entries.size())};
}

}  // namespace mixprec::ops
