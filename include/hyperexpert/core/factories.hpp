#pragma once

// New tensors: constant, random, or converted from another scalar type or back end.

#include <cstdint>

#include "hyperexpert/core/kernels/launch.hpp"
#include "hyperexpert/core/random.hpp"
#include "hyperexpert/core/tensor.hpp"

namespace hyperexpert {
namespace detail {

template <class T>
struct Fill {
  T* out;
  T value;
  HX_KERNEL void operator()(Index i) const { out[i] = value; }
};

template <class T>
struct FillNormal {
  T* out;
  Index size;
  std::uint64_t key;
  double deviation;

  HX_KERNEL void operator()(Index pair) const {
    const Index i = 2 * pair;
    const auto counter = static_cast<std::uint64_t>(i);
    const NormalPair normal(random_bits(key, counter), random_bits(key, counter + 1));
    out[i] = static_cast<T>(deviation * normal.first);
    if (i + 1 < size) out[i + 1] = static_cast<T>(deviation * normal.second);
  }
};

template <class To, class From>
struct Convert {
  To* out;
  const From* in;
  HX_KERNEL void operator()(Index i) const { out[i] = static_cast<To>(widen(in[i])); }
};

template <Backend B, class To, class From>
void convert(To* out, const From* in, Index size) {
  if constexpr (std::same_as<To, From>) {
    B::copy(out, in, bytes_of<To>(size));
  } else {
    for_each_element<B>(size, Convert<To, From>{out, in});
  }
}

}  // namespace detail

template <class B, class T>
Tensor<B, T> zeros(const Shape& shape) {
  return Tensor<B, T>(shape);
}

template <class B, class T>
Tensor<B, T> full(const Shape& shape, double value) {
  auto result = Tensor<B, T>::uninitialized(shape);
  for_each_element<B>(shape.size(), detail::Fill<T>{result.mutable_data(), static_cast<T>(value)});
  return result;
}

/// Draws from N(0, deviation²). A seed gives the same values, up to rounding, in every scalar type
/// and on every back end.
template <class B, class T>
Tensor<B, T> randn(const Shape& shape, Rng& rng, double deviation = 1) {
  static_assert(detail::check_layer_types<B, T>());
  auto result = Tensor<B, T>::uninitialized(shape);
  for_each_element<B>(
      detail::ceil_div(shape.size(), 2),
      detail::FillNormal<T>{result.mutable_data(), shape.size(), rng.next(), deviation});
  return result;
}

/// A copy in another scalar type.
template <class To, class B, class From>
Tensor<B, To> cast(const Tensor<B, From>& tensor) {
  auto result = Tensor<B, To>::uninitialized(tensor.shape());
  detail::convert<B>(result.mutable_data(), tensor.data(), tensor.size());
  return result;
}

/// A copy on another back end.
template <Backend To, class From, class T>
Tensor<To, T> copy_to(const Tensor<From, T>& tensor) {
  if constexpr (From::is_host) {
    return Tensor<To, T>(tensor.shape(), tensor.span());
  } else {
    return Tensor<To, T>(tensor.shape(), tensor.to_vector());
  }
}

}  // namespace hyperexpert
