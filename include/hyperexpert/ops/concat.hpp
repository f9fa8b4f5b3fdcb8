#pragma once

#include <span>
#include <vector>

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert {
namespace detail {

/// Copies a matrix into a wider one, or out of it.
template <class T>
struct CopyColumns {
  const T* from;
  Index from_stride;
  Sink<T> to;
  Index to_stride;

  HX_KERNEL void operator()(Index row, Index i) const {
    to.put(row * to_stride + i, widen(from[row * from_stride + i]));
  }
};

template <class B, class T>
Variable<B, T> join(Recorder<B>& tape, std::span<const Variable<B, T>> inputs, int any_axis) {
  require(!inputs.empty(), "concat: there is nothing to join");
  const Shape& first = inputs.front().shape();
  const int axis = checked_axis("concat", first, any_axis);
  const auto parts = host_workspace<Variable<B, T>>(tape, std::ssize(inputs));
  Index length = 0;
  bool needs_grad = false;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    parts[i] = tape.use(inputs[i]);
    const Shape& shape = parts[i].shape();
    require(shape.rank() == first.rank() && shape.with(axis, first[axis]) == first,
            "concat: the shapes ", first, " and ", shape, " must be equal but for axis ", any_axis);
    length += shape[axis];
    needs_grad = needs_grad || parts[i].needs_grad();
  }

  const auto y = tape.template new_variable<T>(first.with(axis, length), needs_grad);
  const Index rows = size_between(first, 0, axis);
  const auto width_of = [axis](const Variable<B, T>& x) {
    return size_between(x.shape(), axis, x.shape().rank());
  };
  Index column = 0;
  for (const Variable<B, T>& part : parts) {
    const Index width = width_of(part);
    for_each_cell<B>(rows, width,
                     CopyColumns<T>{part.data(), width, {y.mutable_data() + column}, width_of(y)});
    column += width;
  }
  tape.record("concat", y, [=](const T* dy) {
    for (const Variable<B, T>& part : parts) {
      const Index width = width_of(part);
      if (const auto sink = part.grad_sink())
        for_each_cell<B>(rows, width, CopyColumns<T>{dy, width_of(y), sink, width});
      dy += width;
    }
  });
  return y;
}

}  // namespace detail

/// a and then b along an axis. Their other sizes must be equal.
template <class B, Operand X, Operand Y>
auto concat(Recorder<B>& tape, const X& a, const Y& b, int axis = -1) {
  using T = ScalarOf<X>;
  static_assert(detail::check_same_scalar<T, ScalarOf<Y>>());
  const Variable<B, T> parts[] = {tape.use(a), tape.use(b)};
  return detail::join<B, T>(tape, parts, axis);
}

/// The same for any number of parts, in one node.
template <class B, class T>
Variable<B, T> concat(Recorder<B>& tape, const std::vector<Variable<B, T>>& parts, int axis = -1) {
  return detail::join<B, T>(tape, parts, axis);
}

}  // namespace hyperexpert
