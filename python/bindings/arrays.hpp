#pragma once

// NumPy's and PyTorch's arrays as tensors and back, with no copy either way.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <hyperexpert/distill.hpp>
#include <map>
#include <string>
#include <type_traits>
#include <vector>

namespace hx = hyperexpert;
namespace nb = nanobind;

namespace bindings {

using Cpu = hx::EigenCpu;
using hx::Index;

/// It takes either library's array, and returns PyTorch's.
template <class B>
using ArrayOn = nb::ndarray<nb::pytorch, float, nb::c_contig,
                            std::conditional_t<B::is_host, nb::device::cpu, nb::device::cuda>>;
template <class B>
using ArraysOn = std::map<std::string, ArrayOn<B>>;
using Array = ArrayOn<Cpu>;

/// The array must outlive the tensor.
template <class B = Cpu>
hx::Tensor<B, float> view(const ArrayOn<B>& array) {
  return hx::Tensor<B, float>::view(hx::Shape(std::span(array.shape_ptr(), array.ndim())),
                                    {array.data(), array.size()});
}

template <class B>
hx::NamedTensors<B, float> views(const ArraysOn<B>& arrays) {
  hx::NamedTensors<B, float> tensors;
  for (const auto& [name, array] : arrays) tensors.emplace(name, view<B>(array));
  return tensors;
}

/// The GPU that the engine works on.
inline int gpu_index = 0;

/// The array keeps the tensor's memory alive.
template <class B>
ArrayOn<B> array_of(const hx::Tensor<B, float>& tensor) {
  using Tensor = hx::Tensor<B, float>;
  auto* handle = new Tensor(tensor);
  const nb::capsule owner(handle, [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<std::size_t> shape(tensor.shape().begin(), tensor.shape().end());
  return ArrayOn<B>(handle->mutable_data(), shape.size(), shape.data(), owner, nullptr,
                    nb::dtype<float>(), ArrayOn<B>::DeviceType, B::is_host ? 0 : gpu_index);
}

template <class B>
ArraysOn<B> arrays_of(const hx::NamedTensors<B, float>& tensors) {
  ArraysOn<B> arrays;
  for (const auto& [name, tensor] : tensors) arrays.emplace(name, array_of(tensor));
  return arrays;
}

}  // namespace bindings
