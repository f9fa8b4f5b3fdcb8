#pragma once

// Text and numbers as they go into a page.

#include <cmath>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "hyperexpert/core/error.hpp"
#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert {

/// 0.01235 or 1.235e+07; "–" for what is not finite.
inline std::string format_number(double value, int digits = 4) {
  return std::isfinite(value) ? detail::concat(std::setprecision(digits), value) : "–";
}

/// 1,234,567
inline std::string format_count(Index count) {
  std::string text = std::to_string(count);
  for (Index at = std::ssize(text) - 3; at > (count < 0 ? 1 : 0); at -= 3) {
    text.insert(static_cast<std::size_t>(at), 1, ',');
  }
  return text;
}

namespace detail {

/// Bytes that are not UTF-8 become U+FFFD.
inline std::string valid_utf8(std::string_view bytes) {
  using Json = nlohmann::ordered_json;
  return Json::parse(Json(bytes).dump(-1, ' ', false, Json::error_handler_t::replace));
}

/// For an element's content or a quoted attribute. HTML allows no control character but white
/// space.
inline std::string escape_html(std::string_view text) {
  std::string out;
  for (const char letter : valid_utf8(text)) {
    const auto code = static_cast<unsigned char>(letter);
    if (std::string_view("&<>\"'").find(letter) != std::string_view::npos) {
      out += "&#" + std::to_string(code) + ';';
    } else if ((code < 0x20 && letter != '\n' && letter != '\t' && letter != '\r') ||
               code == 0x7f) {
      out += "\xEF\xBF\xBD";
    } else {
      out += letter;
    }
  }
  return out;
}

}  // namespace detail
}  // namespace hyperexpert
