#pragma once

#include "hyperexpert/ops/squared_error.hpp"

namespace hyperexpert::detail {

template <class T>
struct WeightedRowError {
  SquaredDifference<T> squared;
  const float* weight;
  Index width;
  double* sums;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Wide<T> sum = team.sum(width, [&](Index i) { return squared(row * width + i); });
    team.once([&] { sums[row] = weight[row] * sum; });
  }
};

template <class T>
struct WeightedErrorBackward {
  Sink<T> out;
  const T* prediction;
  const T* target;
  const float* weight;
  Index width;
  const Wide<T>* d_loss;
  Wide<T> factor;

  HX_KERNEL void operator()(Index row, Index column) const {
    const Index i = row * width + column;
    out.put(i, *d_loss * factor * weight[row] * (widen(prediction[i]) - widen(target[i])));
  }
};

/// scale · Σ weight[row] · ‖prediction[row] − target[row]‖². It is a plain sum over the rows, so
/// the gradients of a batch's shares add up to the batch's.
template <class B, class T>
auto weighted_error(Recorder<B>& tape, const Variable<B, T>& prediction, const Tensor<B, T>& target,
                    const Tensor<B, float>& weight, double scale) {
  using A = Wide<T>;
  const Index rows = weight.size();
  const Index width = target.shape().width();
  const T* wanted = tape.use(target).data();
  const float* weights = tape.use(weight).data();

  const auto loss = output<A>(tape, {}, prediction);
  auto* sums = workspace<double>(tape, rows);
  for_each_row<B>(rows, width,
                  WeightedRowError<T>{{prediction.data(), wanted}, weights, width, sums});
  for_each_row<B>(1, rows, ScaledTotal<A>{{sums, rows}, scale, loss.mutable_data()});
  tape.record("weighted_error", loss, [=](const A* d_loss) {
    for_each_cell<B>(rows, width,
                     WeightedErrorBackward<T>{prediction.grad_sink(), prediction.data(), wanted,
                                              weights, width, d_loss, static_cast<A>(2 * scale)});
  });
  return loss;
}

}  // namespace hyperexpert::detail
