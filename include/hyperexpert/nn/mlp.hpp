#pragma once

// The MLP of every block and expert: down(act(gate x) ⊙ up x), or down(act(up x)). Its owner holds
// the matrices under its family's names, and shows them by `matrices()`.

#include <span>

#include "hyperexpert/nn/linear.hpp"
#include "hyperexpert/ops/activation.hpp"
#include "hyperexpert/ops/gated.hpp"
#include "hyperexpert/ops/grouped_linear.hpp"

namespace hyperexpert::detail {

template <class B, class T>
struct MlpMatrices {
  const Linear<B, T>* gate;  // read only where the MLP is gated
  const Linear<B, T>* up;
  const Linear<B, T>* down;
};

/// One MLP, which takes all rows.
template <class B, class T>
struct WholeMlp {
  using Which = const Linear<B, T>* MlpMatrices<B, T>::*;

  MlpMatrices<B, T> matrices;

  Variable<B, T> operator()(Recorder<B>& tape, const Variable<B, T>& x, Which matrix) const {
    return (*(matrices.*matrix))(tape, x);
  }
};

/// Experts, each with its own run of the rows. Results hold the rows end to end.
template <class B, class T, class Expert>
struct RoutedMlps {
  std::span<const Expert> experts;
  std::span<const Index> starts;

  Variable<B, T> operator()(Recorder<B>& tape, const Variable<B, T>& x,
                            typename WholeMlp<B, T>::Which matrix) const {
    return grouped_linear(tape, x, starts, [&](std::size_t e) -> const Linear<B, T>& {
      return *(experts[e].matrices().*matrix);
    });
  }
};

/// The hidden layer of either. activate(gate, up) gets no gate in a plain MLP.
template <class B, class T, class Mlp, class Activate>
Variable<B, T> mlp_neurons(Recorder<B>& tape, const Mlp& mlp, const Variable<B, T>& x,
                           bool is_gated, const Activate& activate) {
  const auto gate = is_gated ? mlp(tape, x, &MlpMatrices<B, T>::gate) : Variable<B, T>{};
  return activate(gate, mlp(tape, x, &MlpMatrices<B, T>::up));
}

template <class B, class T, class Mlp>
Variable<B, T> mlp_output(Recorder<B>& tape, const Mlp& mlp, const Variable<B, T>& neurons) {
  return mlp(tape, neurons, &MlpMatrices<B, T>::down);
}

}  // namespace hyperexpert::detail
