// A shape, or its strides.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

namespace mixprec::ops {

// It allocates nothing for the usual few axes. As in Python, a negative index counts from the end.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}
  template <class Number>
  Dims(const Number* first, const Number* last) {
    for (; first != last; ++first) push_back(*first);
  }

  static Dims zeros(int count) {
    Dims dims;
    while (dims.size() < count) dims.push_back(0);
    return dims;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t* begin() { return size_ > kInlineAxes ? spilled_.data() : inline_; }
  const int64_t* begin() const { return size_ > kInlineAxes ? spilled_.data() : inline_; }
  int64_t* end() { return begin() + size_; }
  const int64_t* end() const { return begin() + size_; }
  int64_t& operator[](int axis) { return begin()[axis < 0 ? axis + size_ : axis]; }
  int64_t operator[](int axis) const { return begin()[axis < 0 ? axis + size_ : axis]; }
  bool operator==(const Dims& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

  void push_back(int64_t value) {
    if (size_ == kInlineAxes) spilled_.assign(inline_, inline_ + size_);
    if (size_ >= kInlineAxes)
      spilled_.push_back(value);
    else
      inline_[size_] = value;
    ++size_;
  }

  // Each is empty if there are no more than `count` axes.
  Dims without_first(int count) const { return {begin() + std::min(count, size_), end()}; }
  Dims without_last(int count) const { return {begin(), end() - std::min(count, size_)}; }

  int64_t product() const {
    int64_t total = 1;
    for (const int64_t value : *this) total *= value;
    return total;
  }

  // Concatenation.
  friend Dims operator+(Dims head, const Dims& tail) {
    for (const int64_t value : tail) head.push_back(value);
    return head;
  }

  friend void append(std::string& text, const Dims& dims) {
    text += "(";
    for (int axis = 0; axis < dims.size(); ++axis) text += (axis ? ", " : "") + std::to_string(dims[axis]);
    text += dims.size() == 1 ? ",)" : ")";
  }

 private:
  static constexpr int kInlineAxes = 5;

  int size_ = 0;
  int64_t inline_[kInlineAxes] = {};
  std::vector<int64_t> spilled_;
};

}  // namespace mixprec::ops
