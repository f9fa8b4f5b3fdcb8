#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "hyperexpert/autodiff/variable.hpp"

namespace hyperexpert {

/// A handle to a trained tensor and its gradient. Copies share both.
template <class B, class T>
class Parameter {
  static_assert(detail::check_layer_types<B, T>());

 public:
  using BackendType = B;
  using Scalar = T;

  explicit Parameter(Tensor<B, T> value) : state_(std::make_shared<State>(std::move(value))) {}

  const Shape& shape() const { return state_->value.shape(); }
  Index size() const { return state_->value.size(); }
  std::vector<T> to_vector() const { return state_->value.to_vector(); }

  /// A handle to the weights: writing through it changes them.
  Tensor<B, T> value() const { return state_->value; }

  /// False until a backward pass reaches the parameter, and again after zero_grad().
  bool has_grad() const { return state_->slot.written; }

  /// A handle to the gradient, which the next step overwrites.
  Tensor<B, T> grad() const {
    require(has_grad(), "grad: the parameter of shape ", shape(),
            " has no gradient; has_grad() tells whether a backward pass reached it");
    return state_->gradient;
  }

  /// To write a gradient from outside a tape: the caller must then put every element.
  Sink<T> grad_sink() { return slot()->template open<T>(); }

  /// Touches no memory.
  void zero_grad() { state_->slot.written = false; }

  /// A frozen parameter gets no gradient, and so no update.
  bool frozen() const { return state_->frozen; }
  void set_frozen(bool frozen) {
    state_->frozen = frozen;
    if (frozen) zero_grad();
  }

  /// The same for all handles to one parameter.
  const void* identity() const { return state_.get(); }

  /// How often a file has overwritten it, which voids all of an optimizer's master copy.
  friend Index& load_count(const Parameter& parameter) { return parameter.state_->loads; }

 private:
  template <class>
  friend class Recorder;

  struct State {
    explicit State(Tensor<B, T> initial) : value(std::move(initial)) {}

    Tensor<B, T> value;
    Tensor<B, T> gradient;
    detail::GradientSlot slot;
    bool frozen = false;
    Index loads = 0;
  };

  /// The gradient is allocated when training first needs it, so inference never pays for it.
  detail::GradientSlot* slot() const {
    if (state_->slot.data == nullptr) {
      state_->gradient = Tensor<B, T>::uninitialized(shape());
      state_->slot.data = state_->gradient.mutable_data();
    }
    return &state_->slot;
  }

  std::shared_ptr<State> state_;
};

}  // namespace hyperexpert
