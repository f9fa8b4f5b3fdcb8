#pragma once

#include "hyperexpert/mpi/communicator.hpp"
#include "hyperexpert/ops/squared_error.hpp"

namespace hyperexpert {
namespace detail {

/// Σ x², on the host.
template <class B, class T>
double energy_of(Recorder<B>& tape, const Tensor<B, T>& x) {
  const Scope<B> scratch(tape);
  auto* total = workspace<double>(tape, 1);
  sum_elements(tape, x.size(), Square<T>{x.data()}, 1, total);
  return download_item<B>(total, {});
}

}  // namespace detail

/// This rank's term of a batch's relMSE: its own Σ (prediction − target)² over every rank's
/// Σ target². The terms, and so their gradients, sum to those of one process with the whole batch.
/// A rank with no rows gets 0, from which `backward` reaches no parameter.
template <class B, Operand X, class T>
Variable<B, Wide<T>> rel_mse(Recorder<B>& tape, const X& prediction, const Tensor<B, T>& target,
                             const Communicator& ranks) {
  if (ranks.size() == 1) return rel_mse(tape, prediction, target);
  const double energy = ranks.sum(detail::energy_of(tape, target));
  require(
      energy != 0,
      "rel_mse: on all ranks the targets are zero or empty, so the relative error is undefined");
  const auto predicted = tape.use(prediction);
  if (predicted.size() > 0 || target.size() > 0)
    return detail::error_ratio(tape, "rel_mse", predicted, tape.use(target), energy);
  const auto zero = output<Wide<T>>(tape, {}, predicted);
  B::zero(zero.mutable_data(), sizeof(Wide<T>));
  return zero;
}

}  // namespace hyperexpert
