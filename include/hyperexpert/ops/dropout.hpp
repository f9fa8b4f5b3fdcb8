#pragma once

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert::detail {

template <class T>
struct Drop {
  Sink<T> out;
  const T* in;
  Index width;
  DropoutMask mask;

  HX_KERNEL void operator()(Index row, Index i) const {
    out.put(row * width + i, mask.factor<Wide<T>>(row, i) * widen(in[row * width + i]));
  }
};

/// y = x ⊙ mask
template <class B, class T>
Variable<B, T> dropout(Recorder<B>& tape, const Variable<B, T>& x, const DropoutMask& mask) {
  if (!mask.drops()) return x;
  const Index rows = x.shape().rows();
  const Index width = x.shape().width();
  const auto y = output<T>(tape, x.shape(), x);
  for_each_cell<B>(rows, width, Drop<T>{{y.mutable_data()}, x.data(), width, mask});
  tape.record("dropout", y, [=](const T* dy) {
    for_each_cell<B>(rows, width, Drop<T>{x.grad_sink(), dy, width, mask});
  });
  return y;
}

}  // namespace hyperexpert::detail
