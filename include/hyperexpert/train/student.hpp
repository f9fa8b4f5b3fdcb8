#pragma once

#include <concepts>
#include <span>
#include <utility>
#include <vector>

#include "hyperexpert/data/stream.hpp"
#include "hyperexpert/nn/layer.hpp"
#include "hyperexpert/ops/squared_error.hpp"

namespace hyperexpert {
namespace detail {

template <class Derived, class B, class T>
Variable<B, T> input_of(const Layer<Derived, B, T>& layer);

template <class S>
using InputOf = decltype(input_of(std::declval<const S&>()));

}  // namespace detail

/// A Layer that maps x[..., d] to its guess of y, residual included.
template <class S>
concept Student = requires(const S& student, const detail::InputOf<S>& x,
                           Recorder<typename detail::InputOf<S>::BackendType>& tape) {
  { student.forward(tape, x) } -> std::same_as<detail::InputOf<S>>;
  student.visit(detail::IgnoreMember{});
};

/// One that trains in a Scaling's units. `change(tape, batch)` maps batch.x to its guess of
/// batch.y, which is y − x there, and afterwards `fold` moves the scales into the weights.
template <class S>
concept ScaledStudent =
    Student<S> && requires(S& student, const Scaling& scaling) { student.fold(scaling); };

namespace detail {

template <class S, class B, class T>
Variable<B, T> predict(const S& student, Recorder<B>& tape, const Batch<B, T>& batch) {
  Variable<B, T> guess;
  if constexpr (ScaledStudent<S>) {
    guess = student.change(tape, batch);
  } else {
    guess = student.forward(tape, tape.use(batch.x));
  }
  require(guess.shape() == batch.x.shape(), "the student maps x of shape ", batch.x.shape(), " to ",
          guess.shape(), ", but y has the shape of x");
  return guess;
}

/// Of a student that works in these scales. With chunks, each token gets the summary of its own.
template <class B, class T, class S>
Errors student_errors(const S& student, const Cache& cache, std::span<const Index> rows,
                      const Scaling& scaling, Index chunk) {
  const Chunking chunking(cache, chunk);
  CacheReader reader(cache);
  auto row = rows.begin();
  return measure_errors(cache, rows, [&](const Tokens& tokens) {
    const auto scaled = [&](const std::vector<float>& values) {
      const Tensor<B, float> table({std::ssize(values) / tokens.width, tokens.width}, values);
      scaling.fold_input(table);
      return cast<T>(table);
    };
    std::vector<float> summaries;
    for (Index i = 0; i < tokens.rows && chunk > 1; ++i) {
      const std::vector<float> summary = read_summary(reader, chunking.chunk_of(*row++));
      summaries.insert(summaries.end(), summary.begin(), summary.end());
    }
    Recorder<B>& tape = inference_recorder<B>();
    const Scope<B> scratch(tape);
    Batch<B, T> batch{.x = scaled(tokens.x)};
    if (chunk > 1) batch.summary = scaled(summaries);
    std::vector<float> change = cast<float>(predict(student, tape, batch).to_tensor()).to_vector();
    for (std::size_t i = 0; i < change.size(); ++i)
      change[i] = ScaledStudent<S> ? change[i] * scaling.output : change[i] - tokens.x[i];
    return change;
  });
}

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
