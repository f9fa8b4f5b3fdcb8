#pragma once

#include "hyperexpert/ops/reduce.hpp"

namespace hyperexpert {
namespace detail {

/// Where the weight applies: to the normalised row, or to the row before it is measured.
enum class NormWeight : std::uint8_t { after, before };

template <class T, NormWeight Place>
struct RmsRows {
  using A = Wide<T>;

  Index width;
  const T* x;
  const T* weight;
  A offset;
  A* inverse_rms;  // [rows]

  HX_KERNEL A gain(Index i) const { return offset + widen(weight[i]); }
  HX_KERNEL A weighted(Index row, Index i) const { return widen(x[row * width + i]) * gain(i); }

  /// What the RMS is taken of.
  HX_KERNEL A measured(Index row, Index i) const {
    return Place == NormWeight::before ? weighted(row, i) : widen(x[row * width + i]);
  }
};

template <class T, NormWeight Place>
struct RmsForward {
  RmsRows<T, Place> in;
  Wide<T> eps;
  T* y;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    using A = Wide<T>;
    const A energy =
        team.sum(in.width, [&](Index i) { return in.measured(row, i) * in.measured(row, i); });
    const A inverse = 1 / square_root(energy / static_cast<A>(in.width) + eps);
    team.once([&] { in.inverse_rms[row] = inverse; });
    team.for_each(in.width, [&](Index i) {
      y[row * in.width + i] = static_cast<T>(in.weighted(row, i) * inverse);
    });
  }
};

/// With s = 1 / rms and m the measured row: dx = s (w dy − s² mean(dy w x) · m ∂m/∂x).
template <class T, NormWeight Place>
struct RmsBackward {
  RmsRows<T, Place> in;
  const T* dy;
  Sink<T> dx;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    using A = Wide<T>;
    const T* gradient = dy + row * in.width;
    const A s = in.inverse_rms[row];
    const A dot =
        team.sum(in.width, [&](Index i) { return widen(gradient[i]) * in.weighted(row, i); });
    const A through_rms = s * s * dot / static_cast<A>(in.width);
    team.for_each(in.width, [&](Index i) {
      const A w = in.gain(i);
      const A along = in.measured(row, i) * (Place == NormWeight::before ? w : A{1});
      dx.put(row * in.width + i, s * (w * widen(gradient[i]) - through_rms * along));
    });
  }
};

template <class T, NormWeight Place>
struct RmsWeightTerm {
  RmsRows<T, Place> in;
  const T* dy;

  HX_KERNEL Wide<T> operator()(Index row, Index i) const {
    return widen(dy[row * in.width + i]) * in.measured(row, i) * in.inverse_rms[row];
  }
};

/// A weight that applies before is fixed: it gets no gradient.
template <NormWeight Place, class B, class T>
Variable<B, T> normalize_rows(Recorder<B>& tape, const Variable<B, T>& x,
                              const Variable<B, T>& weight, double eps, double offset = 0) {
  const Index rows = x.shape().rows();
  const Index width = x.shape().width();
  require(x.shape().rank() > 0 && weight.shape() == Shape{width}, "rms_norm: the input has shape ",
          x.shape(), " and the weight ", weight.shape(), ", but they must be [..., d] and [d]");

  const auto y = output<T>(tape, x.shape(), x, weight);
  const RmsRows<T, Place> in{width, x.data(), weight.data(), static_cast<Wide<T>>(offset),
                             workspace<Wide<T>>(tape, rows)};
  for_each_row<B>(rows, width,
                  RmsForward<T, Place>{in, static_cast<Wide<T>>(eps), y.mutable_data()});
  [[maybe_unused]] Recorder<B>* recorder = &tape;
  tape.record("rms_norm", y, [=](const T* dy) {
    if (const auto dx = x.grad_sink())
      for_each_row<B>(rows, width, RmsBackward<T, Place>{in, dy, dx});
    if constexpr (Place == NormWeight::after) {
      if (const auto dw = weight.grad_sink()) {
        sum_columns(*recorder, rows, width, RmsWeightTerm<T, Place>{in, dy}, dw);
      }
    }
  });
  return y;
}

}  // namespace detail

/// y = x / √(mean(x²) + eps) ⊙ (offset + weight), over the last dimension
template <class B, Operand X, Operand W>
auto rms_norm(Recorder<B>& tape, const X& x, const W& weight, double eps = 1e-5,
              double offset = 0) {
  static_assert(detail::check_same_scalar<ScalarOf<X>, ScalarOf<W>>());
  return detail::normalize_rows<detail::NormWeight::after>(tape, tape.use(x), tape.use(weight), eps,
                                                           offset);
}

}  // namespace hyperexpert
