#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/autodiff/tape.hpp"
#include "hyperexpert/ops/arithmetic.hpp"
#include "hyperexpert/ops/sum.hpp"

namespace hyperexpert {

/// Compares the tape's gradients of a random projection of forward(Recorder<B>&) with central
/// differences, for each parameter that is not frozen. It goes backward twice, so a rule that
/// assigns where it should add fails too. Throws for the first parameter whose relative error is
/// above the tolerance, and otherwise returns the largest. The module is left with no gradients.
template <class B, class M, class Forward>
double check_gradients(const M& module, const Forward& forward, double tolerance = 1e-6) {
  constexpr double step = 1e-6;
  GrowingTape<B> tape;
  const auto loss = [&] {
    tape.clear();
    Rng rng(99);
    const auto y = forward(static_cast<Recorder<B>&>(tape));
    static_assert(std::same_as<ScalarOf<decltype(y)>, double>, "check_gradients needs double");
    return sum(tape, multiply(tape, y, randn<B, double>(y.shape(), rng)));
  };
  const double centre = loss().item();
  require(std::isfinite(centre), "check_gradients: the forward's result is not finite");
  require(loss().item() == centre,
          "check_gradients: two forwards give different results; to turn "
          "dropout off, call tape.set_training(false) in the forward");
  for_each_parameter(module, [](std::string_view /*name*/, auto& p) { p.zero_grad(); });
  for (int pass = 0; pass < 2; ++pass) tape.backward(loss());

  double worst = 0;
  for_each_parameter(module, [&](std::string_view name, Parameter<B, double>& parameter) {
    if (parameter.frozen()) return;
    std::vector<double> point = parameter.to_vector();
    const auto twice =
        parameter.has_grad() ? parameter.grad().to_vector() : std::vector(point.size(), 0.0);
    parameter.zero_grad();
    double error = 0;
    double norm = 0;
    for (std::size_t i = 0; i < point.size(); ++i) {
      const double weight = point[i];
      const auto loss_at = [&](double value) {
        point[i] = value;
        parameter.value().assign(point);
        return loss().item();
      };
      const double slope = (loss_at(weight + step) - loss_at(weight - step)) / (2 * step);
      point[i] = weight;
      error = std::hypot(error, twice[i] / 2 - slope);
      norm = std::hypot(norm, slope);
    }
    parameter.value().assign(point);
    if (norm > 0) error /= norm;
    require(error <= tolerance, "check_gradients: the gradient of '", name, "', of shape ",
            parameter.shape(), ", is off by ", error, "; the tolerance is ", tolerance);
    worst = std::max(worst, error);
  });
  return worst;
}

}  // namespace hyperexpert
