#pragma once

#include <concepts>
#include <span>
#include <utility>
#include <vector>

#include "hyperexpert/data/stream.hpp"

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

}  // namespace detail
}  // namespace hyperexpert
