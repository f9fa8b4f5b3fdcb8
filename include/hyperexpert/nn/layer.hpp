#pragma once

#include <cstddef>
#include <optional>
#include <utility>

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/autodiff/tape.hpp"

namespace hyperexpert {
namespace detail {

/// The deviation of the normal distribution that weights start from.
inline constexpr double initial_deviation = 0.02;

/// Tokens that an untaped call works on at a time, which bounds its scratch.
inline constexpr Index inference_tile = 1024;

/// A layer moves and does not copy, because a copy would silently share its parameters.
struct MoveOnly {
  MoveOnly() = default;
  MoveOnly(const MoveOnly&) = delete;
  MoveOnly(MoveOnly&&) = default;
  MoveOnly& operator=(const MoveOnly&) = delete;
  MoveOnly& operator=(MoveOnly&&) = default;
  ~MoveOnly() = default;
};

/// An untaped call's result, in memory of its own.
template <class B, class T>
Tensor<B, T> owned(const Variable<B, T>& variable) {
  return variable.to_tensor();
}

/// forward(recorder, x) with no tape, in one piece.
template <class B, class T, class Forward>
auto untaped(const Tensor<B, T>& x, const Forward& forward) {
  Recorder<B>& recorder = inference_recorder<B>();
  const Scope<B> scratch(recorder);
  return owned(forward(recorder, recorder.use(x)));
}

/// Runs forward(recorder, x) with no tape, over tiles of x's first axis, whose entries must be
/// independent and each be `tokens` tokens.
template <class B, class T, class Forward>
auto infer_tiled(const Tensor<B, T>& x, Index tokens, const Forward& forward) {
  Recorder<B>& recorder = inference_recorder<B>();
  const Index count = x.shape()[0];
  const Index tile = ceil_div(inference_tile, tokens > 0 ? tokens : 1);
  decltype(owned(forward(recorder, recorder.use(x)))) result;
  for (Index first = 0; first == 0 || first < count; first += tile) {
    const Scope<B> scratch(recorder);
    const Index last = smaller(first + tile, count);
    const auto part = forward(recorder, recorder.use(x.slice(first, last)));
    if (first == 0) result = result.uninitialized(part.shape().with(0, count));
    auto place = result.slice(first, last);
    B::copy(place.mutable_data(), part.data(), place.bytes());
  }
  return result;
}

/// The same for a forward that treats each row of x[..., width] alone.
template <class B, class T, class Forward>
Tensor<B, T> infer_by_token(const Tensor<B, T>& x, const Forward& forward) {
  const Tensor<B, T> y = infer_tiled(x.reshape({x.shape().rows(), x.shape().width()}), 1, forward);
  return y.reshape(x.shape().with(-1, y.shape().width()));
}

/// The same for one that treats each sequence of x[..., time, width] alone, and keeps its shape.
template <class B, class T, class Forward>
Tensor<B, T> infer_by_sequence(const Tensor<B, T>& x, const Forward& forward) {
  const Index time = x.shape().rank() > 1 ? x.shape()[-2] : 1;
  const Shape sequences{time > 0 ? x.shape().rows() / time : 0, time, x.shape().width()};
  return infer_tiled(x.reshape(sequences), time, forward).reshape(x.shape());
}

template <class Student>
void require_made_for(const Student& student, Index layer) {
  if constexpr (requires { student.made_for_layer; }) {
    const Index own = student.made_for_layer.value_or(layer);
    require(own == layer, "splice: the student was made for another layer: its file names layer ",
            own, ", but this is layer ", layer,
            ". To put it here anyway, first call made_for_layer.reset() on it");
  }
}

}  // namespace detail

/// Gives a layer its calls. Derived supplies `tape_nodes`, `visit`, and
/// `forward(Recorder<B>&, const Variable<B, Input>&) const`, which is written once for all of them.
template <class Derived, class B, class Input>
class Layer : detail::MoveOnly {
 public:
  /// The number of the model's layer that its weights were made for, where the file that they were
  /// loaded from names one. `splice` puts it nowhere else, until this is reset.
  mutable std::optional<Index> made_for_layer{};

  /// Training, on a tape.
  template <class TapeBackend, std::size_t Capacity, Operand X>
  auto operator()(Tape<TapeBackend, Capacity>& tape, const X& x) const {
    static_assert(std::same_as<TapeBackend, B>, "mixed back ends: the tape's is not the layer's");
    static_assert(detail::check_capacity<Capacity, Derived::tape_nodes>());
    return (*this)(static_cast<Recorder<B>&>(tape), x);
  }

  /// Inside another layer's forward.
  template <Operand X>
  auto operator()(Recorder<B>& recorder, const X& x) const {
    static_assert(detail::check_same_scalar<Input, ScalarOf<X>>());
    return self().forward(recorder, recorder.use(x));
  }

  /// Inference: no tape, no dropout, an owning result, and safe from several threads at once.
  template <class TensorBackend, class T>
  auto operator()(const Tensor<TensorBackend, T>& x) const {
    static_assert(std::same_as<TensorBackend, B>,
                  "mixed back ends: move the tensor over with hx::copy_to<Backend>(tensor)");
    static_assert(detail::check_same_scalar<Input, T>());
    return self().infer(x);
  }

  /// The number of parameters.
  Index footprint() const { return count_parameters(self()); }

  /// The untaped call in one piece. A layer that can be tiled hides this with its own.
  auto infer(const Tensor<B, Input>& x) const {
    return detail::untaped(
        x, [&](auto& tape, const auto& in) { return this->self().forward(tape, in); });
  }

 private:
  const Derived& self() const { return static_cast<const Derived&>(*this); }
};

}  // namespace hyperexpert
