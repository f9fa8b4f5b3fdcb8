#pragma once

#include <string>

#include "hyperexpert/ops/reduce.hpp"

namespace hyperexpert {
namespace detail {

template <class T>
struct Square {
  const T* x;
  HX_KERNEL Wide<T> operator()(Index i) const { return widen(x[i]) * widen(x[i]); }
};

template <class T>
struct SquaredDifference {
  const T* a;
  const T* b;

  HX_KERNEL Wide<T> operator()(Index i) const {
    const Wide<T> difference = widen(a[i]) - widen(b[i]);
    return difference * difference;
  }
};

/// loss = error / denominator. `saved` gets 2 / denominator, and the loss again if the denominator
/// depends on the targets.
template <class A>
struct ErrorRatio {
  Partials error;
  Partials energy;  // none: the denominator is the constant
  double constant;
  A* loss;
  A* saved;
  Fault* fault;
  Fault zero_targets;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index /*row*/) const {
    const double denominator = constant + energy.total(team);
    const double ratio = error.total(team) / denominator;
    team.once([&] {
      if (denominator == 0) fault->raise(zero_targets);
      *loss = static_cast<A>(ratio);
      saved[0] = static_cast<A>(2 / denominator);
      saved[1] = static_cast<A>(energy.count > 0 ? ratio : 0);
    });
  }
};

/// With e = prediction − target: d prediction = 2 e / D, and d target = −2 (e + loss · target) / D.
template <class T>
struct ErrorBackward {
  Sink<T> out;
  const T* prediction;
  const T* target;
  const Wide<T>* d_loss;
  const Wide<T>* saved;
  bool of_target;

  HX_KERNEL void operator()(Index i) const {
    const Wide<T> error = widen(prediction[i]) - widen(target[i]);
    const Wide<T> for_target = -error - saved[1] * widen(target[i]);
    out.put(i, *d_loss * saved[0] * select(of_target, for_target, error));
  }
};

inline std::string describe_zero_targets(const Fault& fault) {
  return concat(fault.op, ": all ", fault.limit,
                " targets are zero, so the relative error is undefined");
}

/// Σ (prediction − target)² over a constant or, where that is 0, over Σ target².
template <class B, class T, class U>
auto error_ratio(Recorder<B>& tape, const char* op, const Variable<B, T>& prediction,
                 const Variable<B, U>& target, double constant) {
  static_assert(check_same_scalar<T, U>());
  using A = Wide<T>;
  const Index size = target.size();
  require(prediction.shape() == target.shape(), op, ": the prediction has shape ",
          prediction.shape(), ", but the target ", target.shape());
  require(size > 0, op, ": the batch of shape ", target.shape(), " is empty");

  const auto loss = output<A>(tape, {}, prediction, target);
  A* saved = workspace<A>(tape, 2);
  const Partials error =
      partial_sums(tape, size, SquaredDifference<T>{prediction.data(), target.data()});
  const Partials energy =
      constant == 0 ? partial_sums(tape, size, Square<T>{target.data()}) : Partials{};
  for_each_row<B>(1, error.count,
                  ErrorRatio<A>{error,
                                energy,
                                constant,
                                loss.mutable_data(),
                                saved,
                                B::fault(),
                                {.describe = describe_zero_targets, .op = op, .limit = size}});
  B::check_fault();

  tape.record(op, loss, [=](const A* d_loss) {
    for (const bool of_target : {false, true}) {
      if (const auto sink = (of_target ? target : prediction).grad_sink()) {
        for_each_element<B>(size, ErrorBackward<T>{sink, prediction.data(), target.data(), d_loss,
                                                   saved, of_target});
      }
    }
  });
  return loss;
}

}  // namespace detail

/// Σ (prediction − target)², as a Wide<T> of rank 0.
template <class B, Operand X, Operand Y>
auto squared_error(Recorder<B>& tape, const X& prediction, const Y& target) {
  return detail::error_ratio(tape, "squared_error", tape.use(prediction), tape.use(target), 1);
}

/// The mean of (prediction − target)², as a Wide<T> of rank 0.
template <class B, Operand X, Operand Y>
auto mse(Recorder<B>& tape, const X& prediction, const Y& target) {
  return detail::error_ratio(tape, "mse", tape.use(prediction), tape.use(target),
                             static_cast<double>(target.size()));
}

/// Σ (prediction − target)² / Σ target², as a Wide<T> of rank 0.
template <class B, Operand X, Operand Y>
auto rel_mse(Recorder<B>& tape, const X& prediction, const Y& target) {
  return detail::error_ratio(tape, "rel_mse", tape.use(prediction), tape.use(target), 0);
}

}  // namespace hyperexpert
