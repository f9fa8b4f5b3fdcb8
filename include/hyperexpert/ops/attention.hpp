#pragma once

#include "hyperexpert/autodiff/recorder.hpp"
#include "hyperexpert/core/primitives.hpp"
#include "hyperexpert/ops/scale.hpp"

namespace hyperexpert {

/// softmax(q kᵀ / √head_dim) v in each head, for q[..., queries, width], and k and v [..., keys,
/// width]. It is causal: the queries are the last of the key positions, and each sees the keys up
/// to its own. To drop from the softmax, pass a Dropout's next_mask(tape).
template <class B, Operand Q, Operand K, Operand V>
auto attention(Recorder<B>& tape, const Q& query, const K& key, const V& value, Index heads,
               const detail::DropoutMask& mask = {}) {
  using T = ScalarOf<Q>;
  using A = Wide<T>;
  static_assert(detail::check_same_scalar<T, ScalarOf<K>, ScalarOf<V>>());
  const auto q = tape.use(query);
  const auto k = tape.use(key);
  const auto v = tape.use(value);
  require(k.shape().rank() >= 2 && v.shape() == k.shape() && q.shape().rank() >= 2 &&
              q.shape().with(-2, k.shape()[-2]) == k.shape() && q.shape()[-2] <= k.shape()[-2],
          "attention: q, k and v have shapes ", q.shape(), ", ", k.shape(), " and ", v.shape(),
          ", but must be [..., queries, width] and twice [..., keys, width], with queries <= keys");
  require(heads > 0 && q.shape().width() > 0 && q.shape().width() % heads == 0,
          "attention: the width, ", q.shape().width(), ", cannot be split into ", heads, " heads");
  const Index queries = q.shape()[-2];
  const Index batch = queries > 0 ? q.shape().rows() / queries : 0;
  const Index rows = batch * heads * queries;

  const auto y = output<T>(tape, q.shape(), q, k, v);
  const detail::Attention<T> forward{batch,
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
    if (rows == 0) return;
    // The kernel wants three separate sinks, so a repeated input's gradient is added after it.
    const bool own_k = k.data() != q.data();
    const bool own_v = v.data() != q.data() && v.data() != k.data();
    const auto sink = [&](const Variable<B, T>& x, bool own) {
      return own && x.needs_grad() ? x.grad_sink() : Sink<T>{workspace<T>(tape, x.size())};
    };
    const detail::AttentionGradient<T> backward{
        forward, dy, workspace<A>(tape, rows), sink(q, true), sink(k, own_k), sink(v, own_v)};
    run<B>(backward);
    if (!own_k) detail::pass_gradient(k, backward.dk.data);
    if (!own_v) detail::pass_gradient(v, backward.dv.data);
  });
  return y;
}

}  // namespace hyperexpert
