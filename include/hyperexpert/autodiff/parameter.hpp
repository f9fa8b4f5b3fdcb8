#pragma once

#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "hyperexpert/autodiff/gradient_total.hpp"
#include "hyperexpert/autodiff/variable.hpp"
#include "hyperexpert/core/int8_matrix.hpp"

namespace hyperexpert {

/// A handle to a trained tensor and its gradient. Copies share both.
template <class B, class T>
class Parameter {
  static_assert(detail::check_layer_types<B, T>());

 public:
  using BackendType = B;
  using Scalar = T;

  explicit Parameter(Tensor<B, T> value) : state_(std::make_shared<State>(std::move(value))) {}

  const Shape& shape() const { return state_->shape; }
  Index size() const { return shape().size(); }
  std::vector<T> to_vector() const {
    return (is_int8() ? state_->int8->widened() : state_->value).to_vector();
  }

  /// A handle to the weights: writing through it changes them.
  Tensor<B, T> value() const {
    require_plain("value");
    return state_->value;
  }

  /// Whether it is held in 8 bits. It is then frozen for good, and has no value().
  bool is_int8() const { return state_->int8 != nullptr; }

  /// For loaders: puts the matrix in place of the weights, for all handles, and frees them.
  friend void hold_in_int8(const Parameter& parameter,
                           std::shared_ptr<const detail::Int8Matrix<B, T>> matrix) {
    State& state = *parameter.state_;
    state.int8 = std::move(matrix);
    state.value = {};
    state.frozen = true;
  }
  friend const auto& int8_matrix(const Parameter& parameter) { return parameter.state_->int8; }

  /// An adapter's weights in Wide<T>, which optimizers take as their master copy. Otherwise empty.
  friend Tensor<B, Wide<T>>& adapter_master(const Parameter& parameter) {
    return parameter.state_->adapter_master;
  }
  friend bool is_adapter(const Parameter& parameter) {
    return adapter_master(parameter).size() > 0;
  }

  /// False until a backward pass reaches the parameter, and again after zero_grad().
  bool has_grad() const { return state_->slot.written; }

  /// A handle to the gradient, which the next step overwrites.
  Tensor<B, T> grad() const {
    require(has_grad(), "grad: the parameter of shape ", shape(),
            " has no gradient; has_grad() tells whether a backward pass reached it");
    return state_->gradient;
  }

  /// To write a gradient from outside a tape: the caller must then put every element.
  Sink<T> grad_sink() {
    state_->total.forget();
    return slot()->template open<T>();
  }

  /// Touches no memory.
  void zero_grad() {
    state_->slot.written = false;
    state_->total.forget();
  }

  /// A frozen parameter gets no gradient, and so no update.
  bool frozen() const { return state_->frozen; }
  void set_frozen(bool frozen) {
    if (!frozen) require_plain("set_frozen");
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
    explicit State(Tensor<B, T> initial) : shape(initial.shape()), value(std::move(initial)) {}

    Shape shape;
    Tensor<B, T> value;  // or
    std::shared_ptr<const detail::Int8Matrix<B, T>> int8;
    Tensor<B, Wide<T>> adapter_master;
    Tensor<B, T> gradient;
    detail::GradientSlot slot;
    std::conditional_t<std::same_as<T, bfloat16>, detail::GradientTotal<B>, detail::NoGradientTotal>
        total{gradient, slot};
    bool frozen = false;
    Index loads = 0;
  };

  void require_plain(const char* call) const {
    require(!is_int8(), call, ": the parameter of shape ", shape(),
            " is held in 8 bits, and can be neither changed nor trained; read it with to_vector(), "
            "or load the model with hx::Weights::stored");
  }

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
