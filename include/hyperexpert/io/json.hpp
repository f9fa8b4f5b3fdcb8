#pragma once

// JSON from files that may be damaged or hostile.

#include <cstddef>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "hyperexpert/io/input_file.hpp"

namespace hyperexpert::detail {

using Json = nlohmann::json;

inline constexpr Index max_header_bytes = 100'000'000;
inline constexpr std::size_t max_json_depth = 16;
inline constexpr std::size_t max_json_keys = 500'000;  // in one object, so also tensors in a file
inline constexpr std::size_t max_json_values = 16 * max_json_keys;

/// A first pass that builds no tree. It enforces the limits, and finds the duplicate keys that a
/// parser would silently merge.
class JsonGuard {
 public:
  JsonGuard(const InputFile& file, const char* part) : file_(&file), part_(part) {}

  bool null() { return count(); }
  bool boolean(bool /*value*/) { return count(); }
  bool number_integer(Json::number_integer_t /*value*/) { return count(); }
  bool number_unsigned(Json::number_unsigned_t /*value*/) { return count(); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return count(); }
  bool string(std::string& /*value*/) { return count(); }
  bool binary(Json::binary_t& /*value*/) { return count(); }
  bool start_array(std::size_t size) { return start_object(size); }
  bool end_array() { return end_object(); }

  bool start_object(std::size_t /*size*/) {
    if (keys_.size() == max_json_depth)
      file_->refuse(part_, " is nested deeper than the limit of ", max_json_depth, " levels");
    keys_.emplace_back();
    return count();
  }

  bool end_object() {
    keys_.pop_back();
    return true;
  }

  bool key(std::string& name) {
    if (!keys_.back().insert(name).second)
      file_->refuse(part_, " has the duplicate key ", quote(name));
    if (keys_.back().size() > max_json_keys)
      file_->refuse(part_, " lists more tensors or keys than the limit of ", max_json_keys);
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) {
    file_->refuse(part_, " is not valid JSON in UTF-8 at its byte ", position,
                  "; the file is damaged or cut off, so download or write it again");
  }

 private:
  bool count() {
    if (++values_ > max_json_values)
      file_->refuse(part_, " holds more values than the limit of ", max_json_values);
    return true;
  }

  const InputFile* file_;
  const char* part_;
  std::vector<std::set<std::string>> keys_;  // of each open object
  std::size_t values_ = 0;
};

/// The JSON object in a range of the file, which messages call `part`.
inline Json read_json(const InputFile& file, const char* part, Index offset, std::uint64_t bytes) {
  if (bytes > max_header_bytes)
    file.refuse(part, " claims ", bytes, " bytes, but the limit is ", max_header_bytes);
  file.require_size(offset + static_cast<Index>(bytes));
  const std::string text = file.text(offset, static_cast<Index>(bytes));
  JsonGuard guard(file, part);
  Json::sax_parse(text, &guard);
  Json object = Json::parse(text);
  if (!object.is_object()) file.refuse(part, " is not a JSON object");
  return object;
}

}  // namespace hyperexpert::detail
