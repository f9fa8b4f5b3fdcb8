#pragma once

// CPU tensors as Eigen matrices, and the other way round. [..., width] is seen as [rows, width].

#include <type_traits>

#include "hyperexpert/backend/cpu/eigen.hpp"
#include "hyperexpert/backend/cpu/eigen_cpu.hpp"
#include "hyperexpert/core/tensor.hpp"

namespace hyperexpert {
namespace detail {

template <class T>
using ToEigen = std::conditional_t<std::same_as<T, bfloat16>, Eigen::bfloat16, T>;

template <class T>
using FromEigen = std::conditional_t<std::same_as<T, Eigen::bfloat16>, bfloat16, T>;

/// Floats in a row, for Eigen's vectorised sums.
inline Eigen::Map<const Eigen::VectorXf> as_vector(const float* values, Index size) {
  return {values, size};
}

}  // namespace detail

/// The Eigen matrix with a tensor's layout.
template <class T>
using RowMajorMatrix =
    Eigen::Matrix<detail::ToEigen<T>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <class T>
Eigen::Map<const RowMajorMatrix<T>> as_eigen(const Tensor<EigenCpu, T>& tensor) {
  return {reinterpret_cast<const detail::ToEigen<T>*>(tensor.data()), tensor.shape().rows(),
          tensor.shape().width()};
}

/// Counts as a write to the tensor.
template <class T>
Eigen::Map<RowMajorMatrix<T>> as_mutable_eigen(Tensor<EigenCpu, T>& tensor) {
  return {reinterpret_cast<detail::ToEigen<T>*>(tensor.mutable_data()), tensor.shape().rows(),
          tensor.shape().width()};
}

/// A copy of any Eigen matrix or expression.
template <class Derived>
auto from_eigen(const Eigen::MatrixBase<Derived>& source) {
  using T = detail::FromEigen<typename Derived::Scalar>;
  auto tensor = Tensor<EigenCpu, T>::uninitialized({source.rows(), source.cols()});
  as_mutable_eigen(tensor) = source;
  return tensor;
}

/// Borrows a row-major matrix's elements. It must outlive the tensor, and keep its size.
template <class Derived>
auto view_eigen(Eigen::PlainObjectBase<Derived>& source) {
  static_assert(Derived::IsRowMajor || Derived::IsVectorAtCompileTime,
                "a tensor is row-major: use hx::from_eigen to copy a column-major matrix");
  using T = detail::FromEigen<typename Derived::Scalar>;
  return Tensor<EigenCpu, T>::view(
      {source.rows(), source.cols()},
      {reinterpret_cast<T*>(source.data()), static_cast<std::size_t>(source.size())});
}

}  // namespace hyperexpert
