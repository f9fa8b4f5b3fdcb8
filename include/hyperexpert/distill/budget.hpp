#pragma once

// Shares a budget of parameters among layers. Each tries half and twice an even share for a short
// while, and the power law through the two errors says what one more parameter would gain it.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <vector>

#include "hyperexpert/distill/layer_run.hpp"

namespace hyperexpert::detail {

/// The parameters that a layer may get.
struct BudgetRange {
  Index least;
  Index most;

  BudgetRange(Index d, Index layers, const DistillOptions& options) {
    const Index smallest =
        Candidate{"", sizes_within(d, 0, options)}.parameters() + untrained_values(d, options);
    const Index even = *options.budget / layers;
    require(even >= smallest, "`budget` ", *options.budget,
            " is too small: the smallest expert of width ", d, " has ", smallest,
            " parameters, so ", layers, layers == 1 ? " layer needs " : " layers need ",
            smallest * layers);
    least = std::max(smallest, even / 2);
    most = std::min(even + std::min(even, Shape::max_size), *options.budget - (layers - 1) * least);
  }
};

/// `errors` holds each layer's at range.least and at range.most. The result sums to the budget.
inline std::vector<Index> share_budget(Index budget, const BudgetRange& range,
                                       const std::vector<double>& errors) {
  std::vector<Index> shares(errors.size() / 2, range.least);
  const auto growth = [&](Index size) {
    return static_cast<double>(size) / static_cast<double>(range.least);
  };
  // −d error / d size. Of layers that gain nothing, the smallest comes first.
  const auto gain = [&](std::size_t layer) {
    const double small = errors[2 * layer];
    const double fall = std::log(small / errors[2 * layer + 1]) / std::log(growth(range.most));
    if (!std::isfinite(fall)) return -growth(shares[layer]);
    const double power = std::clamp(fall, 0.02, 1.0);
    return power * small * std::pow(growth(shares[layer]), -power - 1);
  };
  const Index portion = ceil_div(range.most, 256);
  for (Index left = budget - range.least * std::ssize(shares); left > 0;) {
    std::optional<std::size_t> best;
    for (std::size_t layer = 0; layer < shares.size(); ++layer) {
      if (shares[layer] < range.most && (!best || gain(layer) > gain(*best))) best = layer;
    }
    if (!best) break;
    const Index added = std::min({portion, left, range.most - shares[*best]});
    shares[*best] += added;
    left -= added;
  }
  return shares;
}

/// Writes the layer's two errors, relative to y as the next layer will see them. One process runs
/// it, so that the shares do not depend on the number of ranks. False if it was asked to stop.
template <class B, class T>
bool run_trial(const LayerJob& layer, const BudgetRange& range, DistillOptions options,
               const DistillCallbacks& callbacks, double* errors) {
  const Index d = layer.cache.width();
  options.steps = std::clamp<Index>(options.steps / 10, std::min<Index>(options.steps, 50), 1000);
  LayerStudents<B, T> trial(layer.cache,
                            {{"small", sizes_within(d, range.least, options)},
                             {"large", sizes_within(d, range.most, options)}},
                            options);
  if (!trial.fitting.run({.label = layer.label() + " trial", .callbacks = callbacks})) return false;
  for (const Errors& found : trial.fitting.errors(2048)) *errors++ = found.per_token;
  return true;
}

}  // namespace hyperexpert::detail
