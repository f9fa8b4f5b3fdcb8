#pragma once

// The gated form of the generated expert, y = Σₖ z[k] Vₖ Uₖ x: a gated MLP in which r neurons share
// each gate. It is close to Mixture of Decoders (Oldfield and others, 2025) and to PEER (He, arXiv
// 2407.04153). Both weights are stored as [r, c, d], so that a code's part is r whole rows of each.
//
//   forward    P[j, k] = U[j, k] · x                        product 1
//              y = Σ z[k] P[j, k] V[j, k]                   product 2
//   backward   dV[j, k] = z[k] P[j, k] dy                   product 3
//              Q[j, k] = V[j, k] · dy                       product 4
//              dz[k] = Σ P[j, k] Q[j, k]
//              dU[j, k] = z[k] Q[j, k] x                    product 5
//              dx = Σ z[k] Q[j, k] U[j, k]                  a sixth, only where x needs a gradient
//
// With `top_k`, each of these runs over a token's chosen codes alone.

#include <array>

#include "hyperexpert/ops/generated_expert.hpp"
#include "hyperexpert/ops/top_codes.hpp"

namespace hyperexpert {
namespace detail {

/// out[token, j] = in[token, j] ⊙ z[token]
template <class T>
struct GateRows {
  Index r;
  Index c;
  const T* z;
  const T* in;  // [tokens, r, c]
  T* out;       // may be `in`

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const auto times = [](Wide<T> a, Wide<T> b) { return a * b; };
    map_arrays(team, c, Assign<T>{out + row * c}, times, in + row * c, z + row / r * c);
  }
};

template <class T>
struct GateGradient {
  Index r;
  Index c;
  const T* p;
  const T* q;
  Sink<T> dz;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index token) const {
    const auto term = [](Index /*j*/) { return [](Wide<T> a, Wide<T> b) { return a * b; }; };
    sum_array_rows(team, r, c, Sink<T>{dz.data + token * c, dz.accumulate}, term, p + token * r * c,
                   q + token * r * c);
  }
};

/// y = base + the sum of `parts` arrays.
template <class T>
struct SumParts {
  Index parts;
  Index size;
  const Wide<T>* terms;  // [parts, size]
  const T* base;         // optional
  T* y;

  HX_KERNEL void operator()(Index i) const {
    Wide<T> sum = base != nullptr ? widen(base[i]) : 0;
    for (Index part = 0; part < parts; ++part) sum += terms[part * size + i];
    y[i] = static_cast<T>(sum);
  }
};

/// Product 2 for one token, in r parts. A CPU's threads then each stream whole rows of V, where
/// they would otherwise share every row.
template <class B, class T>
void multiply_in_parts(Recorder<B>& tape, const Product<T>& whole, Index r) {
  constexpr Index most = 8;
  const Index parts = r <= most ? r : 1;
  const Index depth = whole.k / parts;
  auto* terms = workspace<Wide<T>>(tape, parts * whole.n);
  std::array<Product<T, Wide<T>>, most> list{};
  for (Index j = 0; j < parts; ++j) {
    list[static_cast<std::size_t>(j)] = {1,
                                         whole.n,
                                         depth,
                                         matrix(whole.a.data + j * depth, depth),
                                         from(whole.b, j * depth, 0),
                                         terms + j * whole.n,
                                         whole.n};
  }
  run<B>(Products<T, Wide<T>>{{list.data(), static_cast<std::size_t>(parts)}});
  for_each_element<B>(whole.n, SumParts<T>{parts, whole.n, terms, whole.addend, whole.c});
}

/// With all codes, the products are plain ones.
template <class B, class T>
Variable<B, T> gated_by_all(Recorder<B>& tape, const Variable<B, T>& x, const Variable<B, T>& z,
                            const Variable<B, T>& u, const Variable<B, T>& v,
                            const Variable<B, T>& base) {
  const Index tokens = x.shape().rows();
  const Index d = x.shape().width();
  const Index c = z.shape().width();
  const Index rc = u.shape()[0];
  const Index r = rc / c;
  const auto gate = [=](const T* in, T* out) {
    for_each_row<B>(tokens * r, c, GateRows<T>{r, c, z.data(), in, out});
  };

  const auto y = output<T>(tape, x.shape(), x, z, u, v, base);
  T* p = workspace<T>(tape, tokens * rc);
  const LinearProducts<T> with_u{tokens, d, rc, x.data(), u.weights()};
  multiply_matrices<B>(with_u.forward(p));
  {
    const Scope<B> scratch(tape);
    T* gated = workspace<T>(tape, tokens * rc);
    gate(p, gated);
    const Product<T> with_v{tokens,
                            d,
                            rc,
                            matrix<T>(gated, rc),
                            matrix(v.weights(), d),
                            y.mutable_data(),
                            d,
                            base.has_value() ? base.data() : nullptr};
    if (B::is_host && tokens == 1) {
      multiply_in_parts(tape, with_v, r);
    } else {
      multiply_matrices<B>(with_v);
    }
  }
  tape.record("gated_expert", y, [=, &tape](const T* dy) {
    pass_gradient(base, dy);
    const LinearProducts<T> with_v{tokens, d, rc, dy, v.weights()};
    T* rows = workspace<T>(tape, tokens * rc);  // P ⊙ z, then Q, then Q ⊙ z
    if (const auto dv = v.grad_sink()) {
      gate(p, rows);
      multiply_matrices<B>(with_v.weight_gradient(rows, dv));
    }
    if (!x.needs_grad() && !z.needs_grad() && !u.needs_grad()) return;
    multiply_matrices<B>(with_v.forward(rows));
    if (const auto dz = z.grad_sink())
      for_each_row<B>(tokens, rc, GateGradient<T>{r, c, p, rows, dz});
    gate(rows, rows);
    if (const auto du = u.grad_sink()) multiply_matrices<B>(with_u.weight_gradient(rows, du));
    if (const auto dx = x.grad_sink()) multiply_matrices<B>(with_u.input_gradient(rows, dx));
  });
  return y;
}

/// For each choice, out[place] = in[place] · z[token, code]. If dz is given, it also gets
/// p[place] · in[place].
template <class T>
struct GateChoices {
  ChosenCodes chosen;
  const T* z;
  const Wide<T>* p;
  const Wide<T>* in;
  Wide<T>* out;  // may be `in`
  T* dz;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index code) const {
    const Index first = chosen.starts[code];
    team.for_each(chosen.starts[code + 1] - first, [&](Index i) {
      const Index at = chosen.token_at[first + i] * chosen.c + code;
      Wide<T> dot = 0;
      for (Index j = (first + i) * chosen.r; j < (first + i + 1) * chosen.r; ++j) {
        dot += p[j] * in[j];
        out[j] = in[j] * widen(z[at]);
      }
      if (dz != nullptr) dz[at] = static_cast<T>(widen(dz[at]) + dot);
    });
  }
};

template <class B, class T>
Variable<B, T> gated_by_chosen(Recorder<B>& tape, const Variable<B, T>& x, const Variable<B, T>& z,
                               const Variable<B, T>& u, const Variable<B, T>& v,
                               const Variable<B, T>& base, Index k) {
  using A = Wide<T>;
  const ChosenCodes chosen =
      choose_codes(tape, z, k, u.shape()[0] / z.shape().width(), x.shape().width());
  const Index size = chosen.places() * chosen.r;
  const auto y = output<T>(tape, x.shape(), x, z, u, v, base);
  A* p = workspace<A>(tape, size);
  A* gated = workspace<A>(tape, size);
  const auto gate = [=](const A* in, A* out, T* dz) {
    for_each_row<B>(chosen.c, ceil_div(size, chosen.c),
                    GateChoices<T>{chosen, z.data(), p, in, out, dz});
  };
  run<B>(SparseDots<T>{chosen, x.data(), u.weights(), p});
  gate(p, gated, nullptr);
  run<B>(SparseSums<T>{chosen, gated, v.weights(), base.has_value() ? base.data() : nullptr,
                       y.mutable_data()});

  tape.record("gated_expert", y, [=, &tape](const T* dy) {
    pass_gradient(base, dy);
    if (const auto dv = v.grad_sink()) run<B>(SparseGradient<T>{chosen, gated, dy, dv});
    if (!x.needs_grad() && !z.needs_grad() && !u.needs_grad()) return;
    A* q = workspace<A>(tape, size);  // and then Q ⊙ z
    run<B>(SparseDots<T>{chosen, dy, v.weights(), q});
    const Sink<T> dz = z.grad_sink();
    if (dz && !dz.accumulate) B::zero(dz.data, bytes_of<T>(z.size()));
    gate(q, q, dz.data);
    if (const auto du = u.grad_sink()) run<B>(SparseGradient<T>{chosen, q, x.data(), du});
    if (const auto dx = x.grad_sink())
      run<B>(SparseSums<T>{chosen, q, u.weights(), dx.accumulate ? dx.data : nullptr, dx.data});
  });
  return y;
}

/// Whether it is quicker to visit the chosen codes than to multiply all of them, the others by
/// zero. It is where the tokens choose fewer codes than there are. For more tokens, a plain product
/// does about twice as many multiplications a second on a CPU, four times as many in bfloat16, and
/// far more on a GPU.
template <class B, class T>
bool sparse_products_pay(Index tokens, Index c, Index k) {
  return tokens * k <= c || (B::is_host && k * (std::same_as<T, bfloat16> ? 4 : 2) <= c);
}

}  // namespace detail

/// y = base + Σ z[k] (u[j, k] · x) v[j, k] over j < r and k < c, for x and base [..., d], z [...,
/// c], and u and v [r·c, d], which are read as [r, c, d]. The base is optional. With a `top_k`
/// above 0, only each token's largest z count, as `keep_top_k` chooses them.
template <class B, Operand X, Operand Z, Operand U, Operand V>
auto gated_expert(Recorder<B>& tape, const X& x, const Z& z, const U& u, const V& v,
                  Index top_k = 0, const Variable<B, ScalarOf<X>>& base = {}) {
  using T = ScalarOf<X>;
  static_assert(detail::check_same_scalar<T, ScalarOf<Z>, ScalarOf<U>, ScalarOf<V>>());
  detail::check_expert_inputs("gated_expert", tape, x.shape(), z.shape(), base);
  const Index d = x.shape().width();
  const Index c = z.shape().width();
  require(u.shape().rank() == 2 && u.size() > 0 && u.shape()[0] % c == 0 && u.shape()[1] == d &&
              v.shape() == u.shape(),
          "gated_expert: u has shape ", u.shape(), " and v ", v.shape(), ", but both must be [r * ",
          c, ", ", d, "]");
  require(top_k >= 0 && top_k <= c, "gated_expert: top_k is ", top_k,
          ", but must be from 1 to c = ", c, ", or 0 for all codes");
  auto codes = tape.use(z);
  if (top_k > 0 && top_k < c) {
    if (detail::sparse_products_pay<B, T>(x.shape().rows(), c, top_k))
      return detail::gated_by_chosen(tape, tape.use(x), codes, tape.use(u), tape.use(v), base,
                                     top_k);
    codes = keep_top_k(tape, codes, top_k);
  }
  return detail::gated_by_all(tape, tape.use(x), codes, tape.use(u), tape.use(v), base);
}

}  // namespace hyperexpert
