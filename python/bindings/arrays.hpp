#pragma once

// NumPy arrays as tensors and back, with no copy either way.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <hyperexpert/distill.hpp>
#include <map>
#include <string>
#include <vector>

namespace hx = hyperexpert;
namespace nb = nanobind;

namespace bindings {

using B = hx::EigenCpu;
using hx::Index;
using Tensor = hx::Tensor<B, float>;
using Array = nb::ndarray<nb::numpy, float, nb::c_contig, nb::device::cpu>;
using Arrays = std::map<std::string, Array>;

/// The array must outlive the tensor.
inline Tensor view(const Array& array) {
  return Tensor::view(hx::Shape(std::span(array.shape_ptr(), array.ndim())),
                      {array.data(), array.size()});
}

inline hx::NamedTensors<B, float> views(const Arrays& arrays) {
  hx::NamedTensors<B, float> tensors;
  for (const auto& [name, array] : arrays) tensors.emplace(name, view(array));
  return tensors;
}

/// The array keeps the tensor's memory alive.
inline Array array_of(const Tensor& tensor) {
  auto* handle = new Tensor(tensor);
  const nb::capsule owner(handle, [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<std::size_t> shape(tensor.shape().begin(), tensor.shape().end());
  return {handle->mutable_data(), shape.size(), shape.data(), owner};
}

inline Arrays arrays_of(const hx::NamedTensors<B, float>& tensors) {
  Arrays arrays;
  for (const auto& [name, tensor] : tensors) arrays.emplace(name, array_of(tensor));
  return arrays;
}

}  // namespace bindings
