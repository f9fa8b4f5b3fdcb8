#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/io/json.hpp"

namespace hyperexpert::detail {

/// A JSON object that a person may have edited. Each error names its place and the key.
class JsonFields {
 public:
  JsonFields(Json object, std::string place)
      : object_(std::move(object)), place_(std::move(place)) {
    require(object_.is_object(), place_, " must be a JSON object, but is ", quote(object_.dump()));
  }

  const Json& json() const { return object_; }
  const std::string& place() const { return place_; }

  /// A key whose value is null counts as absent.
  bool has(const std::string& key) const {
    return object_.contains(key) && !object_[key].is_null();
  }

  std::vector<std::string> keys() const {
    std::vector<std::string> all;
    for (auto field = object_.begin(); field != object_.end(); ++field) all.push_back(field.key());
    return all;
  }

  // With no fallback, the key must be there.

  Index whole(const std::string& key, std::optional<Index> fallback = {}) const {
    if (fallback && !has(key)) return *fallback;
    const Json& value = at(key, &Json::is_number_integer, "a whole number");
    if (value < 0 || value > INT32_MAX) refuse(key, "it must be from 0 to ", INT32_MAX);
    return value.get<Index>();
  }

  Index size(const std::string& key, std::optional<Index> fallback = {}) const {
    const Index value = whole(key, fallback);
    if (value == 0) refuse(key, "it must be at least 1");
    return value;
  }

  double real(const std::string& key, std::optional<double> fallback = {}) const {
    return fallback && !has(key) ? *fallback : at(key, &Json::is_number, "a number").get<double>();
  }

  double positive(const std::string& key, std::optional<double> fallback = {}) const {
    const double value = real(key, fallback);
    if (has(key) && value <= 0) refuse(key, "it must be above 0");
    return value;
  }

  bool flag(const std::string& key, bool fallback = false) const {
    return has(key) ? at(key, &Json::is_boolean, "true or false").get<bool>() : fallback;
  }

  std::string text(const std::string& key, std::optional<std::string> fallback = {}) const {
    if (fallback && !has(key)) return *fallback;
    return at(key, &Json::is_string, "a string").get<std::string>();
  }

  /// Empty if it is absent.
  Json list(const std::string& key) const {
    return has(key) ? at(key, &Json::is_array, "a list") : Json::array();
  }

  /// Empty if it is absent.
  JsonFields part(const std::string& key) const {
    return {has(key) ? object_[key] : Json::object(), concat(place_, ": ", key)};
  }

  /// "place: key is value, but ..."
  template <class... Parts>
  [[noreturn]] void refuse(const std::string& key, const Parts&... reason) const {
    fail(place_, ": ", key, " is ", has(key) ? object_[key].dump().substr(0, 200) : "missing",
         ", but ", reason...);
  }

 private:
  const Json& at(const std::string& key, bool (Json::*fits)() const, const char* kind) const {
    if (!has(key) || !(object_[key].*fits)()) refuse(key, "it must be ", kind);
    return object_[key];
  }

  Json object_;
  std::string place_;
};

}  // namespace hyperexpert::detail
