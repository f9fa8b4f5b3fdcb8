#pragma once

// What all suites share.

#include <boost/test/unit_test.hpp>

#include <cmath>
#include <filesystem>
#include <initializer_list>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "hyperexpert/expert.hpp"

namespace hx = hyperexpert;

namespace support {

using Scalars = std::tuple<float, double, hx::bfloat16>;

/// A committed file under tests/.
inline std::filesystem::path data_file(const std::string& name) {
  return std::filesystem::path(HX_TEST_DATA) / name;
}

/// The elements of a tensor, parameter, variable or vector.
template <class X>
std::vector<double> values(const X& x) {
  if constexpr (requires { x.to_vector(); }) {
    return values(x.to_vector());
  } else {
    std::vector<double> wide;
    wide.reserve(x.size());
    for (const auto value : x) wide.push_back(static_cast<double>(value));
    return wide;
  }
}

/// ‖actual − expected‖ / ‖expected‖, or the plain distance from an expected zero.
inline double distance(const std::vector<double>& actual, const std::vector<double>& expected) {
  BOOST_TEST_REQUIRE(actual.size() == expected.size());
  double error = 0;
  double energy = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    energy += expected[i] * expected[i];
  }
  return std::sqrt(energy > 0 ? error / energy : error);
}

template <class X, class Y>
double relative_error(const X& actual, const Y& expected) {
  return distance(values(actual), values(expected));
}

/// The tolerance on relative_error against float64, given the one for bfloat16.
template <class T>
constexpr double tolerance(double for_bfloat16) {
  return std::same_as<T, double> ? 1e-12 : std::same_as<T, float> ? 5e-6 : for_bfloat16;
}

/// Checks that the call throws an hx::Error whose message holds all the parts.
template <class Call>
void check_error(const Call& call, std::initializer_list<std::string_view> parts) {
  try {
    call();
    BOOST_ERROR("no error was thrown; expected one with '" << *parts.begin() << "'");
  } catch (const hx::Error& error) {
    for (const std::string_view part : parts) {
      BOOST_TEST(std::string_view(error.what()).find(part) != std::string_view::npos,
                 "'" << part << "' is not in: " << error.what());
    }
  }
}

}  // namespace support
