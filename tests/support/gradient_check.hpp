#pragma once

#include "support/backend.hpp"

namespace support {

using Recorder = hx::Recorder<Backend>;
using Doubles = hx::Tensor<Backend, double>;
using Weights = hx::Parameter<Backend, double>;

inline Weights random_weights(const hx::Shape& shape, hx::Rng& rng) {
  return Weights(hx::randn<Backend, double>(shape, rng));
}

/// The module's parameters, redrawn large enough to bend every activation.
template <class Module>
std::vector<Weights> scramble(const Module& module, hx::Rng& rng, double deviation = 0.5) {
  std::vector<Weights> all;
  hx::for_each_parameter(module, [&](std::string_view, Weights& parameter) {
    parameter.value().assign(hx::randn<Backend, double>(parameter.shape(), rng, deviation));
    all.push_back(parameter);
  });
  return all;
}

inline void check_gradients(
    const std::vector<Weights>& inputs,
    const std::function<hx::Variable<Backend, double>(Recorder&)>& forward) {
  BOOST_TEST(hx::check_gradients<Backend>(inputs, forward) < 1e-6);
}

}  // namespace support
