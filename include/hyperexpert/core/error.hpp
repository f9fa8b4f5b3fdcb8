#pragma once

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

}  // namespace hyperexpert
