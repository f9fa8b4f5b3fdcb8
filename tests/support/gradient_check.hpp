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

/// Compares the tape's gradients of a random projection of forward(tape) with central differences,
/// and checks that a second backward pass adds to them.
inline void check_gradients(
    std::vector<Weights> inputs,
    const std::function<hx::Variable<Backend, double>(Recorder&)>& forward) {
  hx::Tape<Backend, 100> tape;
  const auto loss = [&] {
    tape.clear();
    hx::Rng rng(99);
    const auto y = forward(tape);
    return hx::sum(tape, hx::multiply(tape, y, hx::randn<Backend, double>(y.shape(), rng)));
  };
  for (Weights& input : inputs) input.zero_grad();
  tape.backward(loss());
  tape.backward(loss());

  constexpr double step = 1e-6;
  for (std::size_t which = 0; which < inputs.size(); ++which) {
    const Weights& input = inputs[which];
    std::vector<double> point = input.to_vector();
    std::vector<double> twice_the_slope(point.size());
    for (std::size_t i = 0; i < point.size(); ++i) {
      const double centre = point[i];
      for (const double side : {1, -1}) {
        point[i] = centre + side * step;
        input.value().assign(point);
        twice_the_slope[i] += side * loss().item() / step;
      }
      point[i] = centre;
    }
    input.value().assign(point);
    const auto actual = input.has_grad() ? values(input.grad()) : std::vector<double>(point.size());
    BOOST_TEST(distance(actual, twice_the_slope) < 1e-6,
               "input " << which << " of shape " << input.shape() << " is off by "
                        << distance(actual, twice_the_slope));
  }
}

}  // namespace support
