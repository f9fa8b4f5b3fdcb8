#pragma once

// The low-rank expert that a hypernetwork generates for each token, y = V gelu(U x), with
// U = (G_U z) as [r, d] and V = (G_V z) as [d, r]. Neither is ever formed. With G_U read as
// [r, d, c] and G_V as [d, r·c], which is how they are stored, a token needs
//
//   forward    P[j] = xᵀ G_U[j]                    product 1
//              a[j] = P[j] · z,  h = gelu(a)
//              y = G_V (h ⊗ z)                     product 2
//   backward   dG_V = dy (h ⊗ z)ᵀ                  product 3
//              Q = G_Vᵀ dy                         product 4
//              da[j] = (Q[j] · z) gelu'(a[j])
//              dz = Σ h[j] Q[j] + da[j] P[j]       no product, because P was kept
//              dG_U[j] = x (da[j] z)ᵀ              product 5
//              dx = Σ G_U[j] (da[j] z)             a sixth, only where x needs a gradient

#include "hyperexpert/core/kernels/array_loops.hpp"
#include "hyperexpert/ops/linear.hpp"

namespace hyperexpert {
namespace detail {

/// What the row kernels share. Each token has r rows of length c in `p` and in `outer`.
template <class T>
struct GeneratedRows {
  Index r;
  Index c;
  const T* z;  // [tokens, c]
  T* p;        // [tokens, r, c]
  Wide<T>* a;  // [tokens, r]
  Wide<T>* h;  // [tokens, r]

  template <class Team>
  HX_KERNEL Wide<T> dot_code(Team team, const T* rows, Index row) const {
    return dot_arrays(team, c, rows + row * c, z + row / r * c);
  }

  /// outer[token, j] = factor · z[token]
  template <class Team>
  HX_KERNEL void scale_code(Team team, Wide<T> factor, T* outer, Index row) const {
    const auto scaled = [=](Wide<T> code) { return factor * code; };
    map_arrays(team, c, Assign<T>{outer + row * c}, scaled, z + row / r * c);
  }
};

/// Writes a, h and h ⊗ z.
template <class T>
struct GeneratedHidden {
  GeneratedRows<T> saved;
  T* outer;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Wide<T> a = saved.dot_code(team, saved.p, row);
    const Wide<T> h = activate<TanhGelu>(a);
    team.once([&] {
      saved.a[row] = a;
      saved.h[row] = h;
    });
    saved.scale_code(team, h, outer, row);
  }
};

/// h ⊗ z is as large as P and quick to form, so the backward pass forms it again.
template <class T>
struct OuterWithCode {
  GeneratedRows<T> saved;
  T* outer;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    saved.scale_code(team, saved.h[row], outer, row);
  }
};

/// Writes dz, and da ⊗ z over Q.
template <class T>
struct GeneratedBackward {
  GeneratedRows<T> saved;
  T* q;
  Wide<T>* da;
  Sink<T> dz;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index token) const {
    using A = Wide<T>;
    const Index c = saved.c;
    const Index first = token * saved.r;
    for (Index row = first; row < first + saved.r; ++row) {
      const A dh = saved.dot_code(team, q, row);
      team.once([&] { da[row] = dh * activation_slope<TanhGelu>(saved.a[row]); });
    }
    const auto term = [&](Index j) {
      return [of_q = saved.h[first + j], of_p = da[first + j]](A in_q, A in_p) {
        return of_q * in_q + of_p * in_p;
      };
    };
    if (dz) {
      sum_array_rows(team, saved.r, c, Sink<T>{dz.data + token * c, dz.accumulate}, term,
                     q + first * c, saved.p + first * c);
    }
    for (Index row = first; row < first + saved.r; ++row) saved.scale_code(team, da[row], q, row);
  }
};

/// The two passes on bare memory, so that another autodiff can call them too. The tape only lends
/// scratch.
template <class T>
struct GeneratedPasses {
  /// Each is optional. They stand in the order in which they are written, because of two sinks
  /// that share a tensor, the one opened first overwrites it.
  struct Gradients {
    Sink<T> g_v, z, g_u, x;
  };

  Index tokens;
  Index d;
  const T* x;
  WeightPointer<T> g_u;
  WeightPointer<T> g_v;
  GeneratedRows<T> saved;

  template <class B>
  void forward(Recorder<B>& tape, const T* base, T* y) const {
    const Scope<B> scratch(tape);
    const Index c = saved.c;
    const Index rc = saved.r * c;
    multiply_each<T>(tape, saved.r, [&](Index j) {
      return Product<T>{tokens,          c, d, matrix(x, d), matrix(g_u + j * d * c, c),
                        saved.p + j * c, rc};
    });
    T* outer = workspace<T>(tape, tokens * rc);
    for_each_row<B>(tokens * saved.r, c, GeneratedHidden<T>{saved, outer});
    Product<T> second = LinearProducts<T>{tokens, rc, d, outer, g_v}.forward(y);
    second.addend = base;
    multiply_matrices<B>(second);
  }

  template <class B>
  void backward(Recorder<B>& tape, const T* dy, const Gradients& to) const {
    const Scope<B> scratch(tape);
    const Index c = saved.c;
    const Index rc = saved.r * c;
    T* outer = workspace<T>(tape, tokens * rc);  // h ⊗ z, then Q, then da ⊗ z
    auto* da = workspace<Wide<T>>(tape, tokens * saved.r);
    for_each_row<B>(tokens * saved.r, c, OuterWithCode<T>{saved, outer});
    const LinearProducts<T> second{tokens, rc, d, outer, g_v};
    if (to.g_v) multiply_matrices<B>(second.weight_gradient(dy, to.g_v));
    if (!to.x && !to.z && !to.g_u) return;

    multiply_matrices<B>(second.input_gradient(dy, {outer}));
    for_each_row<B>(tokens, rc, GeneratedBackward<T>{saved, outer, da, to.z});
    if (to.g_u) {
      multiply_each<T>(tape, saved.r, [&](Index j) {
        return Product<T>{d, c, tokens, transposed(x, d), matrix<T>(outer + j * c, rc)}.into(
            {to.g_u.data + j * d * c, to.g_u.accumulate});
      });
    }
    for (Index j = 0; j < saved.r && to.x; ++j) {
      const Product<T> sixth{tokens, d, c, matrix<T>(outer + j * c, rc),
                             transposed(g_u + j * d * c, c)};
      multiply_matrices<B>(sixth.into({to.x.data, to.x.accumulate || j > 0}));
    }
  }
};

/// What both forms ask of x [..., d], its codes z [..., c] and the optional base.
template <class B, class T>
void check_expert_inputs(const char* op, Recorder<B>& tape, const Shape& x, const Shape& z,
                         const Variable<B, T>& base) {
  require(
      x.rank() > 0 && z.rank() > 0 && x.width() > 0 && z.width() > 0 && z == x.with(-1, z.width()),
      op, ": x has shape ", x, " and z ", z, ", but they must be [..., d] and [..., c]");
  if (base.has_value())
    require(tape.use(base).shape() == x, op, ": the base has shape ", base.shape(), ", but x ", x);
}

}  // namespace detail

/// y = base + V gelu(U x), with U = g_u z as [r, d] and V = g_v z as [d, r] for each token. x and
/// the optional base are [..., d], z is [..., c], and g_u and g_v are [r·d, c].
template <class B, Operand X, Operand Z, Operand U, Operand V>
auto generated_expert(Recorder<B>& tape, const X& input, const Z& codes, const U& down, const V& up,
                      const Variable<B, ScalarOf<X>>& base = {}) {
  using T = ScalarOf<X>;
  static_assert(detail::check_same_scalar<T, ScalarOf<Z>, ScalarOf<U>, ScalarOf<V>>());
  const auto x = tape.use(input);
  const auto z = tape.use(codes);
  const auto g_u = tape.use(down);
  const auto g_v = tape.use(up);
  detail::check_expert_inputs("generated_expert", tape, x.shape(), z.shape(), base);
  const Index tokens = x.shape().rows();
  const Index d = x.shape().width();
  const Index c = z.shape().width();
  const Index r = g_u.size() / (d * c);
  require(r > 0 && g_u.shape() == Shape{r * d, c} && g_v.shape() == g_u.shape(),
          "generated_expert: g_u has shape ", g_u.shape(), " and g_v ", g_v.shape(),
          ", but both must be [r * ", d, ", ", c, "]");

  const auto y = output<T>(tape, x.shape(), x, z, g_u, g_v, base);
  const detail::GeneratedRows<T> saved{r,
                                       c,
                                       z.data(),
                                       workspace<T>(tape, tokens * r * c),
                                       workspace<Wide<T>>(tape, tokens * r),
                                       workspace<Wide<T>>(tape, tokens * r)};
  const detail::GeneratedPasses<T> passes{tokens, d, x.data(), g_u.weights(), g_v.weights(), saved};
  passes.forward(tape, base.has_value() ? base.data() : nullptr, y.mutable_data());
  tape.record("generated_expert", y, [=, &tape](const T* dy) {
    detail::pass_gradient(base, dy);
    passes.backward(tape, dy, {g_v.grad_sink(), z.grad_sink(), g_u.grad_sink(), x.grad_sink()});
  });
  return y;
}

}  // namespace hyperexpert
