#pragma once

#include "support/check.hpp"

namespace support {

/// A random product in padded matrices, and its result by the definition. The values are small
/// integers, so every order of summing gives the same result, and a wrong index shows exactly.
template <class B, class T, class Out>
class ProductCase {
 public:
  ProductCase(hx::Index m, hx::Index n, hx::Index k, hx::Rng& rng) {
    const auto flip = [&] { return rng.below(2) == 1; };
    const bool a_flipped = flip();
    const bool b_flipped = flip();
    const hx::Index a_stride = (a_flipped ? m : k) + rng.below(3);
    const hx::Index b_stride = (b_flipped ? k : n) + rng.below(3);
    const hx::Index c_stride = n + rng.below(3);
    const auto a = fill(a_, a_flipped ? k : m, a_flipped ? m : k, a_stride, rng);
    const auto b = fill(b_, b_flipped ? n : k, b_flipped ? k : n, b_stride, rng);
    const auto bias = fill(bias_, 1, n, n, rng);
    auto addend = fill(addend_, m, n, c_stride, rng);
    before_ = expected_ = fill(c_, m, n, c_stride, rng);

    product = {m,
               n,
               k,
               {a_.data(), a_stride, a_flipped},
               {b_.data(), b_stride, b_flipped},
               c_.mutable_data(),
               c_stride};
    if (flip()) product.bias = bias_.data();
    if (flip()) product.addend = flip() ? addend_.data() : c_.data();
    if (product.addend == c_.data()) addend = expected_;

    for (hx::Index row = 0; row < m; ++row) {
      for (hx::Index column = 0; column < n; ++column) {
        double sum = 0;
        if (k > 0) {
          sum = dot(k, a.data() + row * (a_flipped ? 1 : a_stride), a_flipped ? a_stride : 1,
                    b.data() + column * (b_flipped ? b_stride : 1), b_flipped ? 1 : b_stride);
        }
        if (product.bias != nullptr) sum += bias[column];
        if (product.addend != nullptr) sum += addend[row * c_stride + column];
        expected_[row * c_stride + column] = static_cast<Out>(sum);
      }
    }
  }

  /// The padding of c has to be as it was, too. Past the product's reach, c is right or as it was.
  void check(std::string_view kernel) const {
    auto found = values(c_);
    for (hx::Index row = 0; row < product.m; ++row) {
      for (hx::Index column = product.wanted_columns(row + 1); column < product.n; ++column) {
        const hx::Index at = row * product.c_stride + column;
        if (found[at] == before_[at]) found[at] = expected_[at];
      }
    }
    BOOST_TEST((found == expected_), kernel << " is wrong at m, n, k = " << product.m << ", "
                                            << product.n << ", " << product.k << ", transposed "
                                            << product.a.transposed << product.b.transposed);
  }

  hx::Product<T, Out> product;

 private:
  /// Under the sanitizers this would take longer than the kernels that it checks.
  __attribute__((no_sanitize("address", "undefined"))) static double dot(
      hx::Index k, const double* a, hx::Index a_step, const double* b, hx::Index b_step) {
    double sum = 0;
    for (hx::Index i = 0; i < k; ++i) sum += a[i * a_step] * b[i * b_step];
    return sum;
  }

  /// The last row has no padding, so a sanitizer sees a read past it.
  template <class U>
  static std::vector<double> fill(hx::Tensor<B, U>& tensor, hx::Index rows, hx::Index columns,
                                  hx::Index stride, hx::Rng& rng) {
    std::vector<U> drawn(static_cast<std::size_t>(rows > 0 ? (rows - 1) * stride + columns : 0));
    for (U& value : drawn) value = static_cast<U>(rng.below(5) - 2);
    tensor = hx::Tensor<B, U>({std::ssize(drawn)}, drawn);
    return values(drawn);
  }

  hx::Tensor<B, T> a_;
  hx::Tensor<B, T> b_;
  hx::Tensor<B, T> bias_;
  hx::Tensor<B, Out> addend_;
  hx::Tensor<B, Out> c_;
  std::vector<double> before_;
  std::vector<double> expected_;
};

/// Pairs of a factor's type and the result's.
using ProductTypes =
    std::tuple<std::pair<float, float>, std::pair<double, double>,
               std::pair<hx::bfloat16, hx::bfloat16>, std::pair<hx::bfloat16, float>>;

}  // namespace support
