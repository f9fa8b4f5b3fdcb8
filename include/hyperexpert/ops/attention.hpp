#pragma once

#include "hyperexpert/autodiff/recorder.hpp"
#include "hyperexpert/core/kernels/primitives.hpp"
#include "hyperexpert/ops/positions.hpp"
#include "hyperexpert/ops/scale.hpp"

namespace hyperexpert {

struct AttentionOptions {
  Index heads = 0;   // of q. k and v may have fewer, each shared by a run of q's
  double scale = 0;  // of the scores; 0 is 1 / √head_dim
  Index window = 0;  // the most keys that a query sees, its own included; 0 is no limit
};

namespace detail {

/// The kernel's arguments, all but `out`, with `log_sum` from the tape.
template <class B, class T>
Attention<T> plan_attention(Recorder<B>& tape, const Variable<B, T>& q, const Shape& key_shape,
                            const T* k, const T* v, const AttentionOptions& options,
                            const Positions<B>& positions = {}) {
  const Index heads = options.heads;
  const Index width = q.shape().width();
  require(heads > 0 && width > 0 && width % heads == 0, "attention: the width, ", width,
          ", cannot be split into ", heads, " heads");
  const Index head_dim = width / heads;
  const Index key_width = key_shape.width();
  require(key_width > 0 && key_width % head_dim == 0 && width % key_width == 0,
          "attention: the keys have shape ", key_shape, ", but need heads of width ", head_dim,
          ", in a number that divides the queries' ", heads);
  require_rate("attention", "scale", options.scale);
  require(options.window >= 0, "attention: window must not be negative, but is ", options.window);

  const Index queries = q.shape()[-2];
  Attention<T> op{.batch = queries > 0 ? q.shape().rows() / queries : 0,
                  .heads = heads,
                  .head_dim = head_dim,
                  .queries = queries,
                  .keys = key_shape[-2],
                  .q = q.data(),
                  .k = k,
                  .v = v,
                  .out = nullptr,
                  .log_sum = workspace<Wide<T>>(tape, q.shape().rows() * heads),
                  .mask = {},
                  .group = width / key_width,
                  .window = smaller(options.window, key_shape[-2])};
  op.positions = positions_for("attention", tape, q.shape(), positions);
  if (options.scale > 0) op.scale = options.scale;
  return op;
}

}  // namespace detail

/// softmax(scale · q kᵀ) v in each head, for q[..., queries, heads · head_dim], and k and v
/// [..., keys, key heads · head_dim]. It is causal: the queries are the last of the key positions,
/// and each sees the keys up to its own. To drop from the softmax, pass a Dropout's
/// next_mask(tape). With positions[..., queries], a query sees only its own example.
template <class B, Operand Q, Operand K, Operand V>
auto attention(Recorder<B>& tape, const Q& query, const K& key, const V& value,
               const AttentionOptions& options, const detail::DropoutMask& mask = {},
               const Positions<B>& positions = {}) {
  using T = ScalarOf<Q>;
  using A = Wide<T>;
  static_assert(detail::check_same_scalar<T, ScalarOf<K>, ScalarOf<V>>());
  const auto q = tape.use(query);
  const auto k = tape.use(key);
  const auto v = tape.use(value);
  require(k.shape().rank() >= 2 && v.shape() == k.shape() && q.shape().rank() >= 2 &&
              q.shape().with(-2, k.shape()[-2]).with(-1, k.shape()[-1]) == k.shape() &&
              q.shape()[-2] <= k.shape()[-2],
          "attention: q, k and v have shapes ", q.shape(), ", ", k.shape(), " and ", v.shape(),
          ", but must be [..., queries, width] and twice [..., keys, key width], with queries <= "
          "keys");
  auto forward = detail::plan_attention(tape, q, k.shape(), k.data(), v.data(), options, positions);
  const auto y = output<T>(tape, q.shape(), q, k, v);
  forward.out = y.mutable_data();
  forward.mask = mask;
  run<B>(forward);

  const Index rows = q.shape().rows() * options.heads;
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

/// The same with the usual scale and no window.
template <class B, Operand Q, Operand K, Operand V>
auto attention(Recorder<B>& tape, const Q& query, const K& key, const V& value, Index heads,
               const detail::DropoutMask& mask = {}) {
  return attention(tape, query, key, value, AttentionOptions{.heads = heads}, mask);
}

}  // namespace hyperexpert
