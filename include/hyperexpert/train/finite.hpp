#pragma once

#include <algorithm>
#include <string_view>

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/data/cache.hpp"

namespace hyperexpert {

/// Whether no element is NaN or infinite. A GPU's come to the host a piece at a time.
template <class B, class T>
bool all_finite(const Tensor<B, T>& tensor) {
  constexpr Index piece = Index{1} << 20;
  const Tensor<B, T> flat = tensor.reshape({tensor.size()});
  for (Index first = 0; first < flat.size(); first += piece) {
    const auto values = flat.slice(first, std::min(first + piece, flat.size())).to_vector();
    const auto finite = [](T value) { return detail::is_finite(static_cast<float>(value)); };
    if (!std::all_of(values.begin(), values.end(), finite)) return false;
  }
  return true;
}

/// Throws "<cause>: <parameter> is not finite" for the first parameter that is not.
template <class M>
void require_finite(const M& module, std::string_view cause) {
  for_each_parameter(module, [&](std::string_view name, const auto& parameter) {
    require(parameter.is_int8() || all_finite(parameter.value()), cause, ": ", name,
            " is not finite");
  });
}

}  // namespace hyperexpert
