#include "ops/tensor.hpp"

#include <array>
#include <cstdlib>
#include <cstring>
#include <deque>

namespace mixprec::ops {
namespace {

// It is never destroyed, since a daemon thread may use an entry while the process exits.
std::deque<ItemType>& item_types() {
  static auto& all = *new std::deque<ItemType>;
  return all;
}

const auto kItemOfDType = [] {
  std::array<const ItemType*, std::size(kDTypeTraits)> items{};
  for (const DTypeTraits& traits : kDTypeTraits) {
    const auto known = std::ranges::find(item_types(), traits.storage_name, &ItemType::name);
    items[int(traits.dtype)] =
        known != item_types().end()
            ? &*known
            : &item_types().emplace_back(ItemType{traits.storage_name, traits.storage_bits / 8, traits.dtype});
  }
  return items;
}();

}  // namespace

const ItemType& item_type(DType dtype) { return *kItemOfDType[int(dtype)]; }

const ItemType& item_type(std::string_view name, int64_t bytes) {
  const auto known = std::ranges::find(item_types(), name, &ItemType::name);
  return known != item_types().end() ? *known : item_types().emplace_back(ItemType{std::string(name), bytes});
}

const ItemType &kBoolItem = item_type("bool", 1), &kByteItem = item_type("uint8", 1),
               &kInt32Item = item_type("int32", 4), &kInt64Item = item_type("int64", 8);

int64_t read_integer(const char* address, const ItemType& item) {
  const auto read = [&](auto value) { return std::memcpy(&value, address, sizeof value), int64_t(value); };
  return item == kInt32Item ? read(int32_t()) : read(int64_t());
}

std::string device_name(int device) { return device == kCpu ? "the CPU" : concat("GPU ", device); }

Dims contiguous_strides(const Dims& shape, int64_t item_bytes) {
  Dims strides = shape;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = item_bytes;
    item_bytes *= shape[axis];
  }
  return strides;
}

Span TensorView::span() const {
  if (size() == 0) return {0, 0};
  Span span{0, item_bytes()};
  for (int axis = 0; axis < ndim(); ++axis)
    (strides[axis] < 0 ? span.low : span.high) += strides[axis] * (shape[axis] - 1);
  return span;
}

bool TensorView::is_contiguous() const {
  int64_t dense = item_bytes();
  for (int axis = ndim() - 1; axis >= 0; --axis) {
    if (shape[axis] > 1 && strides[axis] != dense) return size() == 0;
    dense *= shape[axis];
  }
  return true;
}

bool TensorView::is_disjoint() const {
  if (is_contiguous()) return true;
  std::vector<std::pair<int64_t, int64_t>> steps_and_lengths;
  for (int axis = 0; axis < ndim(); ++axis)
    if (shape[axis] > 1) steps_and_lengths.emplace_back(std::abs(strides[axis]), shape[axis]);
  std::ranges::sort(steps_and_lengths);
  int64_t covered = item_bytes();
  for (const auto& [step, length] : steps_and_lengths) {
    if (step < covered) return false;
    covered += step * (length - 1);
  }
  return true;
}

bool TensorView::is_aligned() const {
  return starts_on(item_bytes()) &&
         std::ranges::all_of(strides, [&](int64_t stride) { return stride % item_bytes() == 0; });
}

bool TensorView::spans_meet(const TensorView& other) const {
  const Span ours = span(), theirs = other.span();
  const int64_t gap = reinterpret_cast<intptr_t>(other.data) - reinterpret_cast<intptr_t>(data);
  return ours.low < ours.high && theirs.low < theirs.high && gap + theirs.low < ours.high &&
         gap + theirs.high > ours.low;
}

TensorView TensorView::transposed() const {
  TensorView view = *this;
  std::swap(view.shape[-2], view.shape[-1]);
  std::swap(view.strides[-2], view.strides[-1]);
  return view;
}

TensorView TensorView::permuted(const Dims& order) const {
  TensorView view = *this;
  for (int axis = 0; axis < ndim(); ++axis) {
    view.shape[axis] = shape[order[axis]];
    view.strides[axis] = strides[order[axis]];
  }
  return view;
}

std::optional<TensorView> TensorView::reshaped(const Dims& new_shape) const {
  if (new_shape == shape) return *this;
  if (is_contiguous()) return restrided(new_shape, contiguous_strides(new_shape, item_bytes()));
  // Both shapes are cut into the shortest runs of axes that hold equally many elements. Each old run must step evenly.
  Dims new_strides = new_shape;
  int from = 0, to = 0;
  int64_t step = item_bytes();
  while (true) {
    while (from < ndim() && shape[from] == 1) ++from;
    if (from == ndim()) break;
    const int first = to;
    int64_t old_count = shape[from], new_count = new_shape[to++];
    step = strides[from++];
    while (old_count != new_count) {
      if (new_count < old_count) {
        new_count *= new_shape[to++];
      } else if (const int axis = from++; shape[axis] > 1) {
        if (step != strides[axis] * shape[axis]) return std::nullopt;
        old_count *= shape[axis];
        step = strides[axis];
      }
    }
    new_strides[to - 1] = step;
    for (int axis = to - 2; axis >= first; --axis) new_strides[axis] = new_strides[axis + 1] * new_shape[axis + 1];
  }
  while (to < new_shape.size()) new_strides[to++] = step;
  return restrided(new_shape, new_strides);
}

TensorView TensorView::in_any_order() const {
  const auto [low, high] = span();
  return high - low == size() * item_bytes() && is_disjoint() ? restrided({size()}, {item_bytes()}, low) : *this;
}

}  // namespace mixprec::ops
