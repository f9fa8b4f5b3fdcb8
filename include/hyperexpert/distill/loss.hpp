#pragma once

#include "hyperexpert/data/stream.hpp"
#include "hyperexpert/ops/squared_error.hpp"

namespace hyperexpert {
namespace detail {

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

}  // namespace detail

/// fit's default loss: the mean over rows of batch.weight · ‖prediction − batch.y‖².
struct WeightedError {
  template <class B, class T>
  Variable<B, Wide<T>> operator()(Recorder<B>& tape, const Variable<B, T>& prediction,
                                  const Batch<B, T>& batch) const {
    using A = Wide<T>;
    const Index rows = batch.weight.size();
    const Index width = batch.y.shape().width();
    require(prediction.shape() == batch.y.shape() && rows == batch.y.shape().rows(),
            "WeightedError: the prediction has shape ", prediction.shape(), ", y ", batch.y.shape(),
            " and the weights ", batch.weight.shape());
    const double share = 1 / static_cast<double>(rows);
    const T* wanted = tape.use(batch.y).data();
    const float* weights = tape.use(batch.weight).data();

    const auto loss = output<A>(tape, {}, prediction);
    auto* sums = workspace<double>(tape, rows);
    for_each_row<B>(rows, width,
                    detail::WeightedRowError<T>{{prediction.data(), wanted}, weights, width, sums});
    for_each_row<B>(1, rows, detail::ScaledTotal<A>{{sums, rows}, share, loss.mutable_data()});
    tape.record("weighted_error", loss, [=](const A* d_loss) {
      for_each_cell<B>(
          rows, width,
          detail::WeightedErrorBackward<T>{prediction.grad_sink(), prediction.data(), wanted,
                                           weights, width, d_loss, static_cast<A>(2 * share)});
    });
    return loss;
  }
};

}  // namespace hyperexpert
