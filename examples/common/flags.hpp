#pragma once

// How the programs read their flags, and name them in messages.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

namespace example {

/// For a flag's check(). CLI11's own names a range that ends at 1.8e308.
inline const CLI::Validator positive(
    [](const std::string& text) {
      const double value = std::strtod(text.c_str(), nullptr);
      return value > 0 && std::isfinite(value) ? "" : "must be finite and above 0, but is " + text;
    },
    "> 0");

/// Rewrites an integer so that CLI11, which reads 010 as 8, cannot misread it. Returns any error.
template <class Integer>
std::string to_decimal(std::string& text, bool in_list) {
  if (in_list && text.size() > 1 && text[0] == '0') {
    return "the item " + text +
           " has a leading zero: commas part the items of a list, so write a number without them, "
           "as in 1024";
  }
  const char* end = text.data() + text.size();
  Integer value = 0;
  const auto parsed = std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), end, value);
  if (parsed.ec == std::errc::result_out_of_range) return text + " is too large";
  if (parsed.ec != std::errc() || parsed.ptr != end)
    return "must be a whole number in decimal digits alone, but is '" + text + "'";
  text = std::to_string(value);
  return "";
}

inline std::string check_real(const std::string& text) {
  char* end = nullptr;
  static_cast<void>(std::strtod(text.c_str(), &end));
  const bool decimal =
      !text.empty() && *end == '\0' && text.find_first_of("xX") == std::string::npos;
  return decimal ? "" : "must be a decimal number such as 0.001 or 1e-3, but is '" + text + "'";
}

/// Parses the flags. Numbers are decimal, and what is required is not empty.
inline void parse(CLI::App& app, int argc, char** argv) {
  for (CLI::Option* option : app.get_options()) {
    const std::string type = option->get_type_name();
    const auto check = [option, type](std::string& text) -> std::string {
      if (type.starts_with("INT")) return to_decimal<std::int64_t>(text, option->count() > 1);
      if (type.starts_with("UINT") && !text.starts_with('-'))
        return to_decimal<std::uint64_t>(text, false);
      if (type.starts_with("FLOAT")) return check_real(text);
      return option->get_required() && text.empty() ? "must not be empty" : "";
    };
    if (option->get_expected_min() > 0) option->transform(CLI::Validator(check, ""));
  }
  app.parse(argc, argv);
}

/// The library's messages name options, as in `buffer_mib`. This names the app's flags instead.
inline std::string with_flags(const CLI::App& app, std::string text) {
  std::vector<std::pair<std::string, std::string>> spellings{
      {"T = bfloat16", "--dtype bf16"}, {"the option uint16_is_bfloat16", "--uint16-is-bf16"}};
  for (const CLI::Option* option : app.get_options()) {
    std::string name = option->get_single_name();
    std::replace(name.begin(), name.end(), '-', '_');
    spellings.emplace_back(std::string(1, '`').append(name).append(1, '`'), option->get_name());
  }
  for (const auto& [name, flag] : spellings) {
    for (auto at = text.find(name); at != std::string::npos; at = text.find(name, at))
      text.replace(at, name.size(), flag);
  }
  return text;
}

}  // namespace example
