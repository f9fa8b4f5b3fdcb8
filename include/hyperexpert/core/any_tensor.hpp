#pragma once

#include <functional>
#include <utility>

#include "hyperexpert/core/tensor.hpp"

namespace hyperexpert::detail {

/// A tensor handle whose back end and scalar type are run-time facts: what files need of it.
/// `read` and `write` move the elements first … first + count − 1 to and from the host.
struct AnyTensor {
  DType dtype;
  Shape shape;
  std::function<void(void* to, Index first, Index count)> read;
  std::function<void(const void* from, Index first, Index count)> write;

  AnyTensor(DType type, const Shape& sizes, decltype(read) reader, decltype(write) writer = {})
      : dtype(type), shape(sizes), read(std::move(reader)), write(std::move(writer)) {}

  template <class B, class T>
  AnyTensor(Tensor<B, T> tensor)
      : dtype(dtype_of<T>),
        shape(tensor.shape()),
        read([tensor](void* to, Index first, Index count) {
          B::download(to, tensor.data() + first, bytes_of<T>(count));
        }),
        write([tensor](const void* from, Index first, Index count) mutable {
          B::upload(tensor.mutable_data() + first, from, bytes_of<T>(count));
        }) {}
};

}  // namespace hyperexpert::detail
