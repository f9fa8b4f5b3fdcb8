#pragma once

// Elementwise sums, differences, products and quotients. One operand's shape may be the end of the
// other's, such as [d] or [] beside [tokens, d]: it is then repeated over the leading dimensions.

#include <algorithm>

#include "hyperexpert/ops/reduce.hpp"
#include "hyperexpert/ops/scale.hpp"

namespace hyperexpert {
namespace detail {

/// Two operands as a matrix [rows, width] and a row [width].
template <class B, class T>
struct Broadcast {
  Variable<B, T> whole;
  Variable<B, T> repeated;
  Index width;
  Index rows;

  Broadcast(const char* op, const Variable<B, T>& a, const Variable<B, T>& b)
      : whole(a.shape().rank() >= b.shape().rank() ? a : b),
        repeated(a.shape().rank() >= b.shape().rank() ? b : a),
        width(repeated.size()),
        rows(width > 0 ? whole.size() / width : 0) {
    const Shape& end = repeated.shape();
    require(std::equal(end.begin(), end.end(), whole.shape().end() - end.rank()), op,
            ": the shapes ", a.shape(), " and ", b.shape(),
            " differ, and neither ends with the other");
  }
};

template <class T>
struct AddRow {
  T* out;
  const T* matrix;
  const T* repeated;
  Index width;

  HX_KERNEL void operator()(Index row, Index i) const {
    out[row * width + i] = static_cast<T>(widen(matrix[row * width + i]) + widen(repeated[i]));
  }
};

template <class T>
struct SubtractRow {
  T* out;
  const T* matrix;
  const T* repeated;
  Index width;
  Wide<T> sign;  // −1 where the matrix is the one subtracted

  HX_KERNEL void operator()(Index row, Index i) const {
    const Index at = row * width + i;
    out[at] = static_cast<T>(sign * widen(matrix[at]) - sign * widen(repeated[i]));
  }
};

template <class T>
struct MultiplyRow {
  Sink<T> out;
  const T* matrix;
  const T* repeated;
  Index width;

  HX_KERNEL void operator()(Index row, Index i) const {
    out.put(row * width + i, widen(matrix[row * width + i]) * widen(repeated[i]));
  }
};

template <class T>
struct ProductTerm {
  Read<T> a;
  Read<T> b;
  HX_KERNEL Wide<T> operator()(Index row, Index i) const { return a(row, i) * b(row, i); }
};

/// a / b or, given dy, its gradient in one of them. A repeated operand is read with a width of 0.
template <class T>
struct QuotientTerm {
  Read<T> a;
  Read<T> b;
  Read<T> dy{nullptr};
  bool in_divisor = false;

  HX_KERNEL Wide<T> operator()(Index row, Index i) const {
    if (dy.data == nullptr) return a(row, i) / b(row, i);
    const Wide<T> slope = dy(row, i) / b(row, i);
    return in_divisor ? -slope * (a(row, i) / b(row, i)) : slope;
  }
};

template <class T>
struct PutQuotient {
  Sink<T> out;
  QuotientTerm<T> term;
  Index width;

  HX_KERNEL void operator()(Index row, Index i) const { out.put(row * width + i, term(row, i)); }
};

}  // namespace detail

/// y = a + b
template <class B, Operand X, Operand Y>
auto add(Recorder<B>& tape, const X& a, const Y& b) {
  using T = ScalarOf<X>;
  static_assert(detail::check_same_scalar<T, ScalarOf<Y>>());
  const detail::Broadcast<B, T> in("add", tape.use(a), tape.use(b));
  const auto y = output<T>(tape, in.whole.shape(), in.whole, in.repeated);
  for_each_cell<B>(
      in.rows, in.width,
      detail::AddRow<T>{y.mutable_data(), in.whole.data(), in.repeated.data(), in.width});
  tape.record("add", y, [=, &tape](const T* dy) {
    detail::pass_gradient(in.whole, dy);
    if (in.rows == 1) return detail::pass_gradient(in.repeated, dy);
    if (const auto sink = in.repeated.grad_sink()) {
      sum_columns(tape, in.rows, in.width, detail::Read<T>{dy, in.width}, sink);
    }
  });
  return y;
}

/// y = a − b
template <class B, Operand X, Operand Y>
auto subtract(Recorder<B>& tape, const X& a, const Y& b) {
  using T = ScalarOf<X>;
  static_assert(detail::check_same_scalar<T, ScalarOf<Y>>());
  const detail::Broadcast<B, T> in("subtract", tape.use(a), tape.use(b));
  const Wide<T> sign = a.shape() == in.whole.shape() ? 1 : -1;
  const auto y = output<T>(tape, in.whole.shape(), in.whole, in.repeated);
  for_each_cell<B>(in.rows, in.width,
                   detail::SubtractRow<T>{y.mutable_data(), in.whole.data(), in.repeated.data(),
                                          in.width, sign});
  tape.record("subtract", y, [=, &tape](const T* dy) {
    if (const auto sink = in.whole.grad_sink())
      for_each_element<B>(y.size(), detail::Scale<T>{sink, dy, sign});
    if (const auto sink = in.repeated.grad_sink())
      sum_columns(tape, in.rows, in.width, detail::ScaledTerm<T>{{dy, in.width}, -sign}, sink);
  });
  return y;
}

/// y = a ⊙ b
template <class B, Operand X, Operand Y>
auto multiply(Recorder<B>& tape, const X& a, const Y& b) {
  using T = ScalarOf<X>;
  using Multiply = detail::MultiplyRow<T>;
  static_assert(detail::check_same_scalar<T, ScalarOf<Y>>());
  const detail::Broadcast<B, T> in("multiply", tape.use(a), tape.use(b));
  const auto y = output<T>(tape, in.whole.shape(), in.whole, in.repeated);
  for_each_cell<B>(in.rows, in.width,
                   Multiply{{y.mutable_data()}, in.whole.data(), in.repeated.data(), in.width});
  tape.record("multiply", y, [=, &tape](const T* dy) {
    if (const auto sink = in.whole.grad_sink()) {
      for_each_cell<B>(in.rows, in.width, Multiply{sink, dy, in.repeated.data(), in.width});
    }
    if (const auto sink = in.repeated.grad_sink()) {
      const detail::ProductTerm<T> term{{dy, in.width}, {in.whole.data(), in.width}};
      sum_columns(tape, in.rows, in.width, term, sink);
    }
  });
  return y;
}

/// y = a / b
template <class B, Operand X, Operand Y>
auto divide(Recorder<B>& tape, const X& a, const Y& b) {
  using T = ScalarOf<X>;
  using Put = detail::PutQuotient<T>;
  static_assert(detail::check_same_scalar<T, ScalarOf<Y>>());
  const detail::Broadcast<B, T> in("divide", tape.use(a), tape.use(b));
  const bool divisor_repeats = a.shape() == in.whole.shape();
  const detail::Read<T> whole{in.whole.data(), in.width};
  const detail::Read<T> repeated{in.repeated.data(), 0};
  const auto term = [=](const T* dy, bool in_divisor) {
    return detail::QuotientTerm<T>{divisor_repeats ? whole : repeated,
                                   divisor_repeats ? repeated : whole,
                                   {dy, whole.width},
                                   in_divisor};
  };
  const auto y = output<T>(tape, in.whole.shape(), in.whole, in.repeated);
  for_each_cell<B>(in.rows, in.width, Put{{y.mutable_data()}, term(nullptr, false), in.width});
  tape.record("divide", y, [=, &tape](const T* dy) {
    if (const auto sink = in.whole.grad_sink())
      for_each_cell<B>(in.rows, in.width, Put{sink, term(dy, !divisor_repeats), in.width});
    if (const auto sink = in.repeated.grad_sink())
      sum_columns(tape, in.rows, in.width, term(dy, divisor_repeats), sink);
  });
  return y;
}

}  // namespace hyperexpert
