#pragma once

// The predicted KL as the loss of a student that starts from nothing, in a Scaling's units.

#include <vector>

#include "hyperexpert/walk/predicted_kl.hpp"

namespace hyperexpert::detail {

/// q = factor · weight · eᵀ M e up to `limit`, and beyond it 2 √(limit · q) − limit.
template <class T>
struct BoundedKlRow {
  SensedError<T> sensed;
  const float* weights;
  Wide<T> factor;
  Wide<T> limit;
  Wide<T>* values;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const T* error = sensed.error + row * sensed.width;
    Wide<T>* slope = sensed.slope + row * sensed.width;
    const Wide<T> weight = factor * weights[row];
    const Wide<T> q =
        weight * team.sum(sensed.width, [&](Index i) { return widen(error[i]) * slope[i]; });
    const Wide<T> rate = q > limit ? square_root(limit / q) : 1;
    team.for_each(sensed.width, [&](Index i) { slope[i] *= 2 * rate * weight; });
    team.once([&] { values[row] = q > limit ? 2 * rate * q - limit : q; });
  }
};

/// With no block, a typical token costs 1. A few tokens change hundreds of times more than that, as
/// where a block makes or removes the huge state that attention rests on. They must be learned, and
/// their errors must not drown the others, so far beyond 1 the loss grows only as the error does
/// (Huber, 1964). The PredictedKl must outlive it.
template <class B, class T>
class ScaledKl {
 public:
  static constexpr double limit = 25;

  ScaledKl(const PredictedKl<B, T>& kl, const Cache& cache, const Scaling& scaling) : kl_(kl) {
    Recorder<B>& tape = inference_recorder<B>();
    std::vector<double> costs;
    const auto measure = [&](const Tokens& tokens, std::size_t /*first*/) {
      const Scope<B> scratch(tape);
      const Shape shape{tokens.rows, tokens.width};
      const auto sensed = kl.error_of(tape, tape.use(cast<T>(Tensor<B, float>(shape, tokens.x))),
                                      cast<T>(Tensor<B, float>(shape, tokens.y)));
      const std::vector<Wide<T>> slopes = download<B>(sensed.slope, shape.size());
      for (Index row = 0; row < tokens.rows; ++row) {
        double sum = 0;
        for (Index at = row * tokens.width; at < (row + 1) * tokens.width; ++at)
          sum += (double{tokens.x[at]} - tokens.y[at]) * slopes[at];
        costs.push_back(scaling.weight(static_cast<float>(tokens.input_energy(row)),
                                       static_cast<float>(tokens.output_energy(row))) *
                        sum / scaling.output / scaling.output);
      }
    };
    CacheReader(cache).for_each_piece(Split(cache.rows()).training_rows(1024), 512, measure);
    factor_ = 1 / positive_median(costs);
  }

  Variable<B, Wide<T>> operator()(Recorder<B>& tape, const Variable<B, T>& prediction,
                                  const Batch<B, T>& batch) const {
    const SensedError<T> sensed = kl_.error_of(tape, prediction, batch.y);
    auto* values = workspace<Wide<T>>(tape, sensed.rows);
    for_each_row<B>(sensed.rows, sensed.width,
                    BoundedKlRow<T>{sensed, batch.weight.data(), static_cast<Wide<T>>(factor_),
                                    static_cast<Wide<T>>(limit), values});
    return mean_of_rows(tape, "ScaledKl", prediction, values, sensed.slope);
  }

 private:
  const PredictedKl<B, T>& kl_;
  double factor_ = 1;
};

}  // namespace hyperexpert::detail
