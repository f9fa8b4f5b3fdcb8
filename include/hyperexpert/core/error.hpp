#pragma once

#include <cmath>
#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <string>

#include "hyperexpert/core/config.hpp"

namespace hyperexpert {

/// What the library throws. The message names the op or the file, the cause and the values.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

/// Anything that streams, with its type erased, so that all messages share one formatter.
struct Part {
  const void* value;
  void (*print)(std::ostream& out, const void* value);

  Part(const char* text)
      : value(text),
        print([](std::ostream& out, const void* from) { out << static_cast<const char*>(from); }) {}

  template <class T>
  Part(const T& part)
      : value(static_cast<const void*>(&part)),
        print([](std::ostream& out, const void* from) { out << *static_cast<const T*>(from); }) {}
};

/// The parts as they stream, whatever the program's locale.
HX_COLD std::string join_parts(std::initializer_list<Part> parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  for (const Part& part : parts) part.print(text, part.value);
  return text.str();
}

[[noreturn]] HX_COLD void throw_error(std::initializer_list<Part> parts) {
  throw Error(join_parts(parts));
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  return join_parts({Part(parts)...});
}

template <class... Parts>
[[noreturn]] HX_COLD void fail(const Parts&... parts) {
  throw_error({Part(parts)...});
}

}  // namespace detail

/// Throws an Error made of the parts, unless the condition holds.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) detail::fail(parts...);
}

namespace detail {

HX_COLD void require_rate(const char* who, const char* name, double value) {
  require(value >= 0 && std::isfinite(value), who, ": ", name,
          " must be finite and not negative, but is ", value);
}

HX_COLD void require_fraction(const char* who, const char* name, double value) {
  require(value >= 0 && value < 1, who, ": ", name, " must be in [0, 1), but is ", value);
}

}  // namespace detail
}  // namespace hyperexpert
