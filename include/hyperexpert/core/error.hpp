#pragma once

#include <cmath>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

namespace hyperexpert {

/// What the library throws. The message names the op or the file, the cause and the values.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

/// The parts as they stream, whatever the program's locale.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace detail

/// Throws an Error made of the parts, unless the condition holds.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) detail::fail(parts...);
}

namespace detail {

inline void require_rate(const char* who, const char* name, double value) {
  require(value >= 0 && std::isfinite(value), who, ": ", name,
          " must be finite and not negative, but is ", value);
}

inline void require_fraction(const char* who, const char* name, double value) {
  require(value >= 0 && value < 1, who, ": ", name, " must be in [0, 1), but is ", value);
}

}  // namespace detail
}  // namespace hyperexpert
