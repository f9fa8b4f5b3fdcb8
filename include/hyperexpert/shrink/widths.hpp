#pragma once

// Shares one budget of parameters among MLPs: those of a block, or those of a whole model.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "hyperexpert/core/error.hpp"
#include "hyperexpert/core/math.hpp"

namespace hyperexpert {

/// What narrowing one MLP costs.
struct WidthCosts {
  std::vector<double> kl{0};  // predicted, at each width from 0 to the teacher's
  Index per_neuron = 0;       // parameters
  bool removable = false;     // whether the width may be 0

  Index width() const { return std::ssize(kl) - 1; }
};

/// The widths with the least total cost whose neurons have at most `parameters`. Each is its
/// teacher's, or a multiple of `multiple`.
inline std::vector<Index> share_widths(const std::vector<WidthCosts>& mlps, Index parameters,
                                       Index multiple = 8) {
  detail::require_positive("share_widths", "multiple", multiple);
  std::vector<Index> widths;
  Index total = 0;
  for (const WidthCosts& mlp : mlps) total += widths.emplace_back(mlp.width()) * mlp.per_neuron;

  const auto narrower = [&](Index width) { return (width - 1) / multiple * multiple; };
  // Costs need not be convex, so a step's price is the best rate over any number of steps.
  const auto price = [&](std::size_t i) {
    double best = HUGE_VAL;
    const auto kl = [&](Index width) { return mlps[i].kl[static_cast<std::size_t>(width)]; };
    for (Index to = widths[i]; to > 0;) {
      to = narrower(to);
      const auto saved = static_cast<double>((widths[i] - to) * mlps[i].per_neuron);
      if (to > 0 || mlps[i].removable) best = std::min(best, (kl(to) - kl(widths[i])) / saved);
    }
    return best;
  };
  std::vector<double> prices(mlps.size());
  for (std::size_t i = 0; i < mlps.size(); ++i) prices[i] = price(i);
  while (total > parameters) {
    const auto cheapest = std::min_element(prices.begin(), prices.end());
    require(cheapest != prices.end() && std::isfinite(*cheapest), "share_widths: ", parameters,
            " parameters are too few: the narrowest MLPs have ", total);
    const auto i = static_cast<std::size_t>(cheapest - prices.begin());
    total -= (widths[i] - narrower(widths[i])) * mlps[i].per_neuron;
    widths[i] = narrower(widths[i]);
    prices[i] = price(i);
  }
  return widths;
}

}  // namespace hyperexpert
