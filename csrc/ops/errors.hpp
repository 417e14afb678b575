// The exceptions that operators raise, and the formatting of their messages.
#pragma once

#include <concepts>
#include <stdexcept>
#include <string>
#include <string_view>

namespace mixprec::ops {

// Each becomes the Python exception of the same name.
struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};
struct TypeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Other headers add overloads for shapes, dtypes and blocks, which print as Python prints them.
inline void append(std::string& text, std::string_view part) { text += part; }
void append(std::string& text, std::integral auto number) { text += std::to_string(number); }

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

}  // namespace mixprec::ops
