#pragma once

// Scalar formulas for kernels, over float and double. The float forms have no branch and no
// library call on a CPU, so that loops over them vectorise under plain -O2.

#include <cmath>
#include <cstdint>

#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert::detail {

template <class A>
inline constexpr A infinity = static_cast<A>(HUGE_VAL);

HX_KERNEL constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
HX_KERNEL constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
HX_KERNEL constexpr Index round_up(Index a, Index multiple) {
  return ceil_div(a, multiple) * multiple;
}

/// A NaN passes through.
template <class A>
HX_KERNEL A clamp(A x, A low, A high) {
  return select(x < low, low, select(x > high, high, x));
}

HX_KERNEL double exponential(double x) { return ::exp(x); }

/// eˣ = 2ⁿ · eʳ with |r| ≤ ln 2 / 2, to about two units in the last place. It is 0 below −80,
/// short of the slow subnormal numbers, and stops growing at 88.
HX_KERNEL float exponential(float x) {
#ifdef __CUDA_ARCH__
  return ::expf(x);
#else
  constexpr float shifter = 12582912.0F;  // 1.5 · 2²³: adding it leaves an integer in the low bits
  const float bounded = select(x > 88.0F, 88.0F, x);
  const auto n_bits = bit_cast<std::uint32_t>(bounded * 1.44269504F + shifter);
  const auto n = static_cast<float>(static_cast<std::int32_t>(n_bits - 0x4b400000U));
  const float r = (bounded - n * 0.693359375F) + n * 2.12194440e-4F;  // ln 2 in two parts
  const float tail = 1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720)));
  const float series = 1.0F + r * (1.0F + r * (0.5F + r * tail));
  return select(x < -80.0F, 0.0F, series * bit_cast<float>((n_bits + 127U) << 23));
#endif
}

HX_KERNEL double square_root(double x) { return ::sqrt(x); }

/// For x ≥ 0. std::sqrt sets errno, and so does not vectorise: this halves the exponent for a
/// first 1/√x, and refines it by Newton's steps.
HX_KERNEL float square_root(float x) {
#ifdef __CUDA_ARCH__
  return ::sqrtf(x);
#else
  auto inverse = bit_cast<float>(0x5f376400U - (bit_cast<std::uint32_t>(x) >> 1));
  inverse *= 1.5F - 0.5F * (x * inverse) * inverse;
  inverse *= 1.5F - 0.5F * (x * inverse) * inverse;
  const float root = x * inverse;
  return select(x == infinity<float>, x, root + 0.5F * inverse * (x - root * root));
#endif
}

template <class A>
HX_KERNEL A sigmoid(A x) {
  return 1 / (1 + exponential(-x));
}

HX_KERNEL double hyperbolic_tangent(double x) { return ::tanh(x); }

/// 2 σ(2x) − 1 cancels near zero, so there it is Taylor's series.
HX_KERNEL float hyperbolic_tangent(float x) {
  const float s = x * x;
  const float tail = -17.0F / 315 + s * (62.0F / 2835 - s * (1382.0F / 155925));
  const float series = x + x * s * (-1.0F / 3 + s * (2.0F / 15 + s * tail));
  return select(s < 0.16F, series, 2 * sigmoid(2 * x) - 1);
}

/// A gate g(x) of an activation x · g(x), and its derivative.
template <class A>
struct Gate {
  A value;
  A slope;
};

/// Beyond ±9 both GELUs' gates are within 1e-18 of 0 or 1, and their formulas would overflow.
template <class A>
HX_KERNEL Gate<A> saturate(A x, Gate<A> gate) {
  return {select(x < -9, A{0}, select(x > 9, A{1}, gate.value)),
          select(x * x > 81, A{0}, gate.slope)};
}

/// ½ (1 + tanh u) = σ(2u), with u = √(2/π) (x + 0.044715 x³)
struct TanhGelu {
  template <class A>
  HX_KERNEL static Gate<A> gate(A x) {
    constexpr auto linear = static_cast<A>(1.5957691216057308);
    constexpr auto cubic = static_cast<A>(1.5957691216057308 * 0.044715);
    const A s = sigmoid(x * (linear + cubic * x * x));
    return saturate<A>(x, {s, s * (1 - s) * (linear + 3 * cubic * x * x)});
  }
};

/// Φ(x), the normal distribution function
struct ErfGelu {
  HX_KERNEL static Gate<double> gate(double x) {
    return saturate<double>(
        x, {0.5 * ::erfc(-x * 0.7071067811865476), 0.3989422804014327 * ::exp(-0.5 * x * x)});
  }

  /// Abramowitz and Stegun 26.2.17, within 7.5e-8: one exponential gives value and slope.
  HX_KERNEL static Gate<float> gate(float x) {
    const float density = 0.39894228F * exponential(-0.5F * x * x);
    const float t = 1 / (1 + 0.2316419F * ::fabsf(x));
    const float high = 1.781477937F + t * (-1.821255978F + t * 1.330274429F);
    const float tail = density * t * (0.319381530F + t * (-0.356563782F + t * high));
    return saturate<float>(x, {select(x < 0, tail, 1 - tail), density});
  }
};

/// σ(x)
struct Silu {
  template <class A>
  HX_KERNEL static Gate<A> gate(A x) {
    const A s = sigmoid(x);
    return {s, s * (1 - s)};
  }
};

template <class Activation, class A>
HX_KERNEL A activate(A x) {
  return x * Activation::gate(x).value;
}

template <class Activation, class A>
HX_KERNEL A activation_slope(A x) {
  const Gate<A> gate = Activation::gate(x);
  return gate.value + x * gate.slope;
}

}  // namespace hyperexpert::detail
