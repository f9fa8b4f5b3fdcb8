#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "hyperexpert/autodiff/epoch.hpp"
#include "hyperexpert/core/kernels/launch.hpp"
#include "hyperexpert/core/kernels/weight_pointer.hpp"
#include "hyperexpert/core/tensor.hpp"

namespace hyperexpert {
namespace detail {

/// A gradient's memory, and whether it holds anything: "no gradient" is not "zero gradient".
struct GradientSlot {
  void* data = nullptr;
  bool written = false;

  template <class T>
  Sink<T> open() {
    return {static_cast<T*>(data), std::exchange(written, true)};
  }
};

template <class B>
class Rerun;

template <Backend B, class T>
Tensor<B, T> copy_out(const T* data, const Shape& shape) {
  auto tensor = Tensor<B, T>::uninitialized(shape);
  B::copy(tensor.mutable_data(), data, tensor.bytes());
  return tensor;
}

}  // namespace detail

/// A value on a tape. It is cheap to copy, and valid until the tape is cleared.
template <class B, class T>
class Variable {
 public:
  using BackendType = B;
  using Scalar = T;

  /// No value: an optional input that is absent.
  Variable() = default;
  bool has_value() const { return counter_ != nullptr; }

  const Shape& shape() const { return shape_; }
  Index size() const { return shape_.size(); }

  /// A pointer on the back end.
  const T* data() const { return mutable_data(); }

  /// For the op that makes this variable, to fill it.
  HX_OUTLINE T* mutable_data() const {
    require_alive();
    require(int8_ == nullptr, "a matrix of shape ", shape_,
            " is held in 8 bits, and so serves only as the weights of a product or an embedding");
    return data_;
  }

  /// In place of data(), for an op whose weights may be held in 8 bits. `matrix` and `transposed`
  /// make a product's b of it.
  HX_OUTLINE detail::WeightPointer<T> weights() const {
    require_alive();
    return {data_, int8_ != nullptr ? *int8_ : detail::Int8Pointer{}};
  }

  /// The only element.
  Wide<T> item() const { return detail::download_item<B>(data(), shape_); }
  std::vector<T> to_vector() const { return detail::download<B>(data(), size()); }
  Tensor<B, T> to_tensor() const { return detail::copy_out<B>(data(), shape_); }

  bool needs_grad() const { return slot_ != nullptr; }
  bool has_grad() const { return needs_grad() && slot_->written; }

  /// A copy of the gradient that the last backward pass gave it.
  Tensor<B, T> grad() const {
    static_cast<void>(data());
    require(has_grad(), "grad: the variable of shape ", shape_,
            " has no gradient; call backward(), and tape.watch() an input that should get one");
    return detail::copy_out<B>(static_cast<const T*>(slot_->data), shape_);
  }

  /// For a backward rule, which must then put every element. Empty if nothing needs the gradient.
  Sink<T> grad_sink() const { return needs_grad() ? slot_->template open<T>() : Sink<T>{}; }

  /// The same value, through which no gradient flows.
  Variable detach() const {
    Variable result = *this;
    result.slot_ = nullptr;
    return result;
  }

  /// The same value and gradient in another shape.
  Variable reshape(const Shape& shape) const {
    require(shape.size() == size(), "reshape: the shapes ", shape_, " and ", shape,
            " differ in size");
    Variable result = *this;
    result.shape_ = shape;
    return result;
  }

 private:
  template <class>
  friend class Recorder;
  template <class>
  friend class detail::Rerun;

  void require_alive() const {
    require(has_value(), "a variable that has no value was used");
    require(counter_->load(std::memory_order_relaxed) == epoch_, "a variable of shape ", shape_,
            " was used after its tape was cleared; keep a value with to_tensor()");
  }

  T* data_ = nullptr;
  const detail::Int8Pointer* int8_ = nullptr;
  Shape shape_{0};
  detail::GradientSlot* slot_ = nullptr;
  const detail::Epoch::Counter* counter_ = nullptr;
  std::uint64_t epoch_ = 0;
};

/// What an op takes: a Tensor, a Parameter or a Variable.
template <class X>
concept Operand = requires(const X& x) {
  typename X::BackendType;
  typename X::Scalar;
  x.shape();
};

template <Operand X>
using ScalarOf = typename X::Scalar;

}  // namespace hyperexpert
