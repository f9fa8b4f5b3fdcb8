#pragma once

// Ops that do one thing to each whole row of x[..., width].

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert {
namespace detail {

template <class T>
struct CenterRow {
  Index width;
  const T* in;
  Sink<T> out;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const T* x = in + row * width;
    const Wide<T> mean =
        team.sum(width, [&](Index i) { return widen(x[i]); }) / static_cast<Wide<T>>(width);
    team.for_each(width, [&](Index i) { out.put(row * width + i, widen(x[i]) - mean); });
  }
};

/// y = x − mean(x), which is also its own backward rule.
template <class B, class T>
Variable<B, T> center_rows(Recorder<B>& tape, const Variable<B, T>& x) {
  const Index rows = x.shape().rows();
  const Index width = x.shape().width();
  const auto y = output<T>(tape, x.shape(), x);
  for_each_row<B>(rows, width, CenterRow<T>{width, x.data(), {y.mutable_data()}});
  tape.record("center_rows", y, [=](const T* dy) {
    for_each_row<B>(rows, width, CenterRow<T>{width, dy, x.grad_sink()});
  });
  return y;
}

template <class T>
struct GateRow {
  Index width;
  const T* logits;
  const T* in;
  Sink<T> out;

  HX_KERNEL void operator()(Index row, Index i) const {
    out.put(row * width + i, sigmoid(widen(logits[row])) * widen(in[row * width + i]));
  }
};

template <class T>
struct RowGateBackward {
  Index width;
  const T* logits;
  const T* y;
  const T* dy;
  Sink<T> d_logits;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Index at = row * width;
    const auto dot = team.sum(width, [&](Index i) { return widen(y[at + i]) * widen(dy[at + i]); });
    team.once([&] { d_logits.put(row, dot * sigmoid(-widen(logits[row]))); });
  }
};

/// y = σ(logit) x, with a logit for each row.
template <class B, class T>
Variable<B, T> gate_rows(Recorder<B>& tape, const Variable<B, T>& x, const Variable<B, T>& logits) {
  const Index rows = x.shape().rows();
  const Index width = x.shape().width();
  const auto y = output<T>(tape, x.shape(), x, logits);
  for_each_cell<B>(rows, width, GateRow<T>{width, logits.data(), x.data(), {y.mutable_data()}});
  tape.record("gate_rows", y, [=](const T* dy) {
    if (const auto dx = x.grad_sink())
      for_each_cell<B>(rows, width, GateRow<T>{width, logits.data(), dy, dx});
    if (const auto sink = logits.grad_sink())
      for_each_row<B>(rows, width, RowGateBackward<T>{width, logits.data(), y.data(), dy, sink});
  });
  return y;
}

template <class T, class S>
struct ScaleRow {
  Index width;
  const S* factors;
  const T* in;
  Sink<T> out;

  HX_KERNEL void operator()(Index row, Index i) const {
    out.put(row * width + i, widen(factors[row]) * widen(in[row * width + i]));
  }
};

template <class T, class S>
struct DotRow {
  Index width;
  const T* a;
  const T* b;
  Sink<S> out;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Index at = row * width;
    const auto dot = team.sum(width, [&](Index i) { return widen(a[at + i]) * widen(b[at + i]); });
    team.once([&] { out.put(row, dot); });
  }
};

}  // namespace detail

/// y[..., :] = factors[...] · x[..., :]. The factors' shape is x's without its last dimension, or
/// with a 1 there. They may be of type Wide<T>, as a router's weights are.
template <class B, Operand X, Operand F>
auto scale_rows(Recorder<B>& tape, const X& input, const F& factors) {
  using T = ScalarOf<X>;
  using S = ScalarOf<F>;
  static_assert(detail::check_same_scalar<Wide<T>, Wide<S>>());
  const auto x = tape.use(input);
  const auto by = tape.use(factors);
  const Index rows = x.shape().rows();
  const Index width = x.shape().width();
  const Shape column = by.shape().rank() < x.shape().rank() ? by.shape().appended(1) : by.shape();
  require(x.shape().rank() > 0 && column == x.shape().with(-1, 1),
          "scale_rows: the input has shape ", x.shape(), " and the factors ", by.shape(),
          ", but they must be [..., d] and [...] or [..., 1]");

  const auto y = output<T>(tape, x.shape(), x, by);
  for_each_cell<B>(rows, width,
                   detail::ScaleRow<T, S>{width, by.data(), x.data(), {y.mutable_data()}});
  tape.record("scale_rows", y, [=](const T* dy) {
    if (const auto dx = x.grad_sink())
      for_each_cell<B>(rows, width, detail::ScaleRow<T, S>{width, by.data(), dy, dx});
    if (const auto sink = by.grad_sink())
      for_each_row<B>(rows, width, detail::DotRow<T, S>{width, x.data(), dy, sink});
  });
  return y;
}

}  // namespace hyperexpert
