#pragma once

// These follow the C library over the whole range, with its infinities and NaNs.

#include <cmath>

#include "hyperexpert/ops/activation.hpp"

namespace hyperexpert {
namespace detail {

struct Logarithm {
  template <class A>
  HX_KERNEL static A value(A x) {
    return static_cast<A>(::log(x));
  }
  template <class A>
  HX_KERNEL static A slope(A x) {
    return 1 / x;
  }
};

struct Exponential {
  template <class A>
  HX_KERNEL static A value(A x) {
    return static_cast<A>(::exp(x));
  }
  template <class A>
  HX_KERNEL static A slope(A x) {
    return value(x);
  }
};

struct SquareRoot {
  template <class A>
  HX_KERNEL static A value(A x) {
    return static_cast<A>(::sqrt(x));
  }
  template <class A>
  HX_KERNEL static A slope(A x) {
    return 1 / (2 * value(x));
  }
};

}  // namespace detail

/// y = ln x
template <class B, Operand X>
auto log(Recorder<B>& tape, const X& x) {
  return detail::pointwise<detail::Logarithm>(tape, "log", tape.use(x));
}

/// y = eˣ
template <class B, Operand X>
auto exp(Recorder<B>& tape, const X& x) {
  return detail::pointwise<detail::Exponential>(tape, "exp", tape.use(x));
}

/// y = √x
template <class B, Operand X>
auto sqrt(Recorder<B>& tape, const X& x) {
  return detail::pointwise<detail::SquareRoot>(tape, "sqrt", tape.use(x));
}

}  // namespace hyperexpert
