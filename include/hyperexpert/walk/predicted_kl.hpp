#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "hyperexpert/data/stream.hpp"
#include "hyperexpert/ops/linear.hpp"
#include "hyperexpert/ops/row_loss.hpp"
#include "hyperexpert/train/finite.hpp"

namespace hyperexpert {
namespace detail {

/// About 1 / ‖y‖², with a mean of 1. Later layers normalise y, so an error counts relative to it;
/// unweighted, the huge first token of each sequence would decide everything.
struct RelativeWeight {
  float least_energy = 1;  // a token that is nearly zero must not decide everything either
  float factor = 1;

  template <class Team, class T>
  HX_KERNEL Wide<T> operator()(Team team, const T* y, Index width) const {
    const Wide<T> energy = team.sum(width, [&](Index i) { return widen(y[i]) * widen(y[i]); });
    return factor / (energy < least_energy ? least_energy : energy);
  }
};

inline RelativeWeight relative_weight(const Cache& cache) {
  CacheReader reader(cache);
  const Tokens& sample = reader.read(Split(cache.rows()).training_rows(4096));
  std::vector<double> energies(static_cast<std::size_t>(sample.rows));
  for (std::size_t at = 0; at < sample.y.size(); ++at)
    energies[at / static_cast<std::size_t>(sample.width)] += double{sample.y[at]} * sample.y[at];
  const double least = positive_median(energies) / 8;
  double total = 0;
  for (const double energy : energies) total += 1 / std::max(energy, least);
  return {static_cast<float>(least), static_cast<float>(static_cast<double>(sample.rows) / total)};
}

/// use(batch) for the cache's rows, in order, at most `piece` at a time.
template <class B, class T, class Use>
void for_each_batch(const Cache& cache, std::span<const Index> rows, std::size_t piece,
                    const Use& use) {
  CacheReader(cache).for_each_piece_on<B>(rows, piece, [&](const Pairs<B>& pairs, std::size_t) {
    use(Batch<B, T>{cast<T>(pairs.x), cast<T>(pairs.y)});
  });
}

template <class T>
struct Difference {
  const T* a;
  const T* b;
  T* out;
  HX_KERNEL void operator()(Index i) const { out[i] = static_cast<T>(widen(a[i]) - widen(b[i])); }
};

/// e and M e, both [rows, width] in a tape's scratch.
template <class T>
struct SensedError {
  Index rows;
  Index width;
  const T* error;
  Wide<T>* slope;
};

template <class T>
struct PredictedKlRow {
  RelativeWeight weigh;
  Index width;
  const T* y;
  const T* error;
  Wide<T>* slope;  // M e at first
  Wide<T>* values;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Index at = row * width;
    const Wide<T> weight = weigh(team, y + at, width);
    team.for_each(width, [&](Index i) { slope[at + i] *= weight; });
    const auto sum = team.sum(width, [&](Index i) { return widen(error[at + i]) * slope[at + i]; });
    team.once([&] { values[row] = sum / 2; });
  }
};

}  // namespace detail

/// What a block's errors cost the model's predictions, in nats, as a loss for `fit`: the mean over
/// tokens of ½ w eᵀ M e, with e = prediction − y and w ∝ 1 / ‖y‖².
///
/// The sensitivity M [d, d] is the mean of g gᵀ, where g is the gradient at y of the cross-entropy
/// against tokens drawn from the model's own predictions. The identity gives a plain weighted
/// error.
template <class B, class T>
class PredictedKl {
 public:
  /// The cache only sets the scale of w.
  PredictedKl(const Cache& cache, const Tensor<EigenCpu, float>& sensitivity)
      : sensitivity_(sensitivity),
        on_device_(copy_to<B>(cast<T>(sensitivity))),
        weight_(detail::relative_weight(cache)) {
    require(sensitivity.shape() == Shape{cache.width(), cache.width()},
            "PredictedKl: the sensitivity has shape ", sensitivity.shape(),
            ", but the cache has width ", cache.width());
    require(all_finite(sensitivity), "PredictedKl: the sensitivity is not finite");
  }

  const Tensor<EigenCpu, float>& sensitivity() const { return sensitivity_; }
  const detail::RelativeWeight& weight() const { return weight_; }

  Variable<B, Wide<T>> operator()(Recorder<B>& tape, const Variable<B, T>& prediction,
                                  const Batch<B, T>& batch) const {
    const auto [rows, d, error, slope] = error_of(tape, prediction, batch.y);
    auto* values = workspace<Wide<T>>(tape, rows);
    for_each_row<B>(rows, d,
                    detail::PredictedKlRow<T>{weight_, d, batch.y.data(), error, slope, values});
    return detail::mean_of_rows(tape, "PredictedKl", prediction, values, slope);
  }

  /// For a loss that weighs the tokens in another way.
  detail::SensedError<T> error_of(Recorder<B>& tape, const Variable<B, T>& prediction,
                                  const Tensor<B, T>& y) const {
    const Index rows = y.shape().rows();
    const Index d = sensitivity_.shape()[0];
    require(prediction.shape() == y.shape() && y.shape().width() == d,
            "PredictedKl: the prediction has shape ", prediction.shape(), " and y ", y.shape(),
            ", but both must be [..., ", d, "]");
    T* error = workspace<T>(tape, rows * d);
    auto* slope = workspace<Wide<T>>(tape, rows * d);
    for_each_element<B>(rows * d, detail::Difference<T>{prediction.data(), y.data(), error});
    multiply_matrices<B>(Product<T, Wide<T>>{rows, d, d, matrix<T>(error, d),
                                             matrix(on_device_.data(), d), slope, d});
    return {rows, d, error, slope};
  }

  /// The loss of predict(tape, x) over the cache's held-out rows.
  template <class Predict>
  double held_out(const Cache& cache, const Predict& predict) const {
    const std::vector<Index> rows = Split(cache.rows()).held_out_rows();
    Recorder<B>& tape = detail::inference_recorder<B>();
    double total = 0;
    detail::for_each_batch<B, T>(cache, rows, 512, [&](const Batch<B, T>& batch) {
      const detail::Scope<B> scratch(tape);
      const double mean = (*this)(tape, predict(tape, tape.use(batch.x)), batch).item();
      total += mean * static_cast<double>(batch.y.shape().rows());
    });
    return total / static_cast<double>(rows.size());
  }

 private:
  Tensor<EigenCpu, float> sensitivity_;
  Tensor<B, T> on_device_;
  detail::RelativeWeight weight_;
};

}  // namespace hyperexpert
