#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <vector>

#include "hyperexpert/data/cache.hpp"

namespace hyperexpert {

/// How far predictions ŷ are from y. Where there is no error, a ratio is 0 even over 0.
struct Errors {
  double rel_mse = 0;    // Σ‖ŷ − y‖² / Σ‖y‖², which the residual and a few huge tokens flatter
  double per_token = 0;  // the mean over tokens of ‖ŷ − y‖² / ‖y‖², where y is not 0
  double pooled = 0;     // Σ‖ŷ − y‖² / Σ‖y − x‖²
  double median = 0;     // the median over tokens of that ratio, where y is not x
};

inline void to_json(nlohmann::ordered_json& record, const Errors& errors) {
  record = {{"rel_mse", errors.rel_mse}, {"pooled", errors.pooled}};
  record.update({{"median", errors.median}, {"per_token", errors.per_token}});
}

namespace detail {

/// The value with this fraction of the others below it, between two if need be. It reorders them.
inline double quantile(std::vector<double>& values, double fraction) {
  const double place = fraction * static_cast<double>(values.size() - 1);
  const auto low = values.begin() + static_cast<Index>(place);
  std::nth_element(values.begin(), low, values.end());
  const double beyond = place - std::floor(place);
  return beyond == 0 ? *low
                     : (1 - beyond) * *low + beyond * *std::min_element(low + 1, values.end());
}

}  // namespace detail

/// Gives ŷ − x as [rows, d], from the tokens' x.
using ChangePredictor = std::function<std::vector<float>(const Tokens&)>;

inline Errors measure_errors(const Cache& cache, std::span<const Index> rows,
                             const ChangePredictor& predict) {
  const auto ratio = [](double error, double size) { return error == 0 ? 0 : error / size; };
  double errors = 0;
  double outputs = 0;
  double changes = 0;
  double relative = 0;
  double counted = 0;
  std::vector<double> ratios;
  CacheReader(cache).for_each_piece(rows, 512, [&](const Tokens& tokens, std::size_t /*first*/) {
    const std::vector<float> predicted = predict(tokens);
    require(predicted.size() == tokens.x.size(), "measure_errors: the predictor gave ",
            predicted.size(), " values for ", tokens.rows, " rows of width ", tokens.width);
    for (Index row = 0; row < tokens.rows; ++row) {
      const double error = tokens.energy(row, [&](std::size_t at) {
        return predicted[at] - (double{tokens.y[at]} - tokens.x[at]);
      });
      const double output = tokens.output_energy(row);
      const double change = tokens.change_energy(row);
      errors += error;
      outputs += output;
      changes += change;
      relative += output > 0 ? error / output : 0;
      counted += output > 0 ? 1 : 0;
      if (change > 0) ratios.push_back(std::isnan(error) ? HUGE_VAL : error / change);
    }
  });
  const double pooled = ratio(errors, changes);
  return {ratio(errors, outputs), ratio(relative, counted), pooled,
          ratios.empty() ? pooled : detail::quantile(ratios, 0.5)};
}

}  // namespace hyperexpert
