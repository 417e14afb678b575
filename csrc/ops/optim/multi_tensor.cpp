#include "ops/optim/multi_tensor.hpp"

#include "ops/cast.hpp"
#include "ops/optim/overlap.hpp"

namespace mixprec::ops {
namespace {

// The indices count through `written`, and then through `read`.
auto overlapping_pair(OpContext& ctx, const ListArgument& written, const ListArgument& read) {
  std::vector<const TensorView*> views;
  for (const ListArgument* arrays : {&written, &read})
    for (const TensorView& view : arrays->views) views.push_back(&view);
  return find_overlap(ctx, views, written.views.size()).pair;
}

}  // namespace

void check_floats(OpContext& ctx, const ListArgument& arrays) {
  for (size_t i = 0; i < arrays.views.size(); ++i)
    if (!arrays.views[i].item->dtype) ctx.dtype_of(arrays.label(i), arrays.views[i]);
}

void check_shapes(OpContext& ctx, const ListArgument& arrays, const ListArgument& models) {
  check_floats(ctx, arrays);
  for (size_t i = 0; i < arrays.views.size(); ++i)
    if (const Dims &shape = arrays.views[i].shape, &wanted = models.views.at(i).shape; shape != wanted)
      ctx.fail(arrays.label(i), " has shape ", shape, " but ", models.label(i), " has ", wanted,
               "; pass the same shapes, in the same order");
}

void check_written_types(OpContext& ctx, const ListArgument& arrays, std::initializer_list<DType> allowed) {
  check_floats(ctx, arrays);
  for (size_t i = 0; i < arrays.views.size(); ++i) {
    if (std::ranges::count(allowed, arrays.views[i].dtype())) continue;
    std::string names;
    for (const DType dtype : allowed) names += concat(names.empty() ? "" : " or ", item_type(dtype));
    ctx.fail<TypeError>(arrays.label(i), " has dtype ", *arrays.views[i].item,
                        ", and is changed in place; pass an array of ", names);
  }
}

void check_writable(OpContext& ctx, const ListArgument& arrays) {
  for (size_t i = 0; i < arrays.views.size(); ++i)
    if (const TensorView& view = arrays.views[i]; !view.writable || !view.is_disjoint())
      ctx.check_writable(arrays.label(i), view);
}

bool any_overlap(OpContext& ctx, const ListArgument& written, const ListArgument& read) {
  return overlapping_pair(ctx, written, read).has_value();
}

void check_apart(OpContext& ctx, const ListArgument& written, const ListArgument& read, std::string_view hint) {
  const auto label = [&, count = written.views.size()](size_t i) {
    return i < count ? written.label(i) : read.label(i - count);
  };
  if (const auto pair = overlapping_pair(ctx, written, read))
    ctx.fail(label(pair->first), " overlaps ", label(pair->second), "; pass each array once, tied weights too", hint);
}

StagedList::StagedList(OpContext& ctx, const std::vector<TensorView>& gradients, const std::vector<TensorView>& targets,
                       GradientUse use)
    : ctx_(ctx) {
  entries_.reserve(gradients.size());
  int64_t tiles = 0;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const TensorView* gradient = &gradients[i];
    if (!WideTypes::contains(gradient->dtype()))
      gradient = &staged_gradients_.emplace_back(Staged{convert(ctx, *gradient, DType::kFp32), *gradient}).scratch;
    else if (!gradient->is_dense() || use == kReadFromCopies)
      gradient = &staged_gradients_.emplace_back(Staged{ctx.pack(*gradient), *gradient}).scratch;

    const TensorView* target = use == kWrittenInPlace ? gradient : targets.empty() ? nullptr : &targets[i];
    if (target && !target->is_dense())
      target = &staged_targets_.emplace_back(Staged{ctx.pack(*target), *target}).scratch;

    entries_.push_back({gradient->size(), tiles, gradient->data, target ? target->data : nullptr, gradient->dtype(),
                        target ? target->dtype() : DType::kFp32});
    tiles = entries_.back().end_tile();
  }
}

std::vector<TensorEntry> StagedList::entries_without_targets() const {
  std::vector<TensorEntry> entries = entries_;
  for (TensorEntry& entry : entries) entry.target = nullptr;
  return entries;
}

void StagedList::deliver_targets() const {
  for (const auto& [scratch, array] : staged_targets_) ctx_.deliver(scratch, array);
}

void StagedList::deliver_gradients() const {
  for (const auto& [scratch, array] : staged_gradients_) ctx_.deliver(scratch, array);
}

}  // namespace mixprec::ops
