#pragma once

#include "hyperexpert/autodiff/recorder.hpp"
#include "hyperexpert/core/primitives.hpp"

namespace hyperexpert::detail {

/// Causal attention for q[..., queries, width] and three distinct variables q, k and v, the last
/// two [..., keys, width]. The queries are the last of the key positions.
template <class B, class T>
Variable<B, T> attention(Recorder<B>& tape, const Variable<B, T>& q, const Variable<B, T>& k,
                         const Variable<B, T>& v, Index heads, const DropoutMask& mask) {
  using A = Wide<T>;
  const Index queries = q.shape()[-2];
  const Index batch = queries > 0 ? q.shape().rows() / queries : 0;
  const Index rows = batch * heads * queries;

  const auto y = output<T>(tape, q.shape(), q, k, v);
  const Attention<T> forward{batch,
                             heads,
                             q.shape().width() / heads,
                             queries,
                             k.shape()[-2],
                             q.data(),
                             k.data(),
                             v.data(),
                             y.mutable_data(),
                             workspace<A>(tape, rows),
                             mask};
  run<B>(forward);

  tape.record("attention", y, [=, &tape](const T* dy) {
    const auto sink = [&](const Variable<B, T>& x) {
      return x.needs_grad() ? x.grad_sink() : Sink<T>{workspace<T>(tape, x.size())};
    };
    run<B>(AttentionGradient<T>{forward, dy, workspace<A>(tape, rows), sink(q), sink(k), sink(v)});
  });
  return y;
}

}  // namespace hyperexpert::detail
