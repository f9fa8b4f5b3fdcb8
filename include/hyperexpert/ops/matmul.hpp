#pragma once

#include <algorithm>

#include "hyperexpert/ops/linear.hpp"

namespace hyperexpert {
namespace detail {

/// `count` products of [m, k] and [k, n].
struct MatmulSizes {
  Index count;
  Index m;
  Index k;
  Index n;
};

inline MatmulSizes matmul_sizes(const Shape& a, const Shape& b) {
  const bool one_matrix = b.rank() == 2 && a.rank() > 0;
  const bool batched =
      b.rank() > 2 && a.rank() == b.rank() && std::equal(b.begin(), b.end() - 2, a.begin());
  require((one_matrix || batched) && a.width() == b[-2], "matmul: the shapes are ", a, " and ", b,
          ", but must be [..., k] and [k, n], or [..., m, k] and [..., k, n] with the same leading "
          "sizes");
  return {size_between(b, 0, b.rank() - 2), one_matrix ? a.rows() : a[-2], a.width(), b.width()};
}

}  // namespace detail

/// y[..., n] = a[..., k] · b[k, n], or y[..., m, n] = a[..., m, k] · b[..., k, n] for each entry of
/// the leading dimensions.
template <class B, Operand X, Operand Y>
auto matmul(Recorder<B>& tape, const X& left, const Y& right) {
  using T = ScalarOf<X>;
  static_assert(detail::check_same_scalar<T, ScalarOf<Y>>());
  const auto a = tape.use(left);
  const auto b = tape.use(right);
  const detail::MatmulSizes sizes = detail::matmul_sizes(a.shape(), b.shape());
  const Index m = sizes.m;
  const Index k = sizes.k;
  const Index n = sizes.n;

  const auto y = output<T>(tape, a.shape().with(-1, n), a, b);
  detail::multiply_each<T>(tape, sizes.count, [&](Index j) {
    return Product<T>{m,
                      n,
                      k,
                      matrix(a.data() + j * m * k, k),
                      matrix(b.data() + j * k * n, n),
                      y.mutable_data() + j * m * n,
                      n};
  });
  tape.record("matmul", y, [=, &tape](const T* dy) {
    if (const auto da = a.grad_sink()) {
      detail::multiply_each<T>(tape, sizes.count, [&](Index j) {
        return Product<T>{m, k, n, matrix(dy + j * m * n, n), transposed(b.data() + j * k * n, n)}
            .into({da.data + j * m * k, da.accumulate});
      });
    }
    if (const auto db = b.grad_sink()) {
      detail::multiply_each<T>(tape, sizes.count, [&](Index j) {
        return Product<T>{k, n, m, transposed(a.data() + j * m * k, k), matrix(dy + j * m * n, n)}
            .into({db.data + j * k * n, db.accumulate});
      });
    }
  });
  return y;
}

}  // namespace hyperexpert
