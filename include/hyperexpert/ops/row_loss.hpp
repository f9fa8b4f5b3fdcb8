#pragma once

#include "hyperexpert/ops/reduce.hpp"

namespace hyperexpert::detail {

template <class T>
struct SavedSlope {
  Sink<T> dx;
  const Wide<T>* slope;
  const Wide<T>* d_loss;
  Wide<T> share;

  HX_KERNEL void operator()(Index i) const { dx.put(i, *d_loss * share * slope[i]); }
};

/// Finishes a loss whose kernel has left a value for each row of x, and that value's gradient in
/// x's shape: the mean of the values, or 0 if there are none.
template <class B, class T>
Variable<B, Wide<T>> mean_of_rows(Recorder<B>& tape, const char* op, const Variable<B, T>& x,
                                  const Wide<T>* values, const Wide<T>* slope) {
  using A = Wide<T>;
  const Index rows = x.shape().rows();
  const double share = rows > 0 ? 1 / static_cast<double>(rows) : 0;
  const auto loss = output<A>(tape, {}, x);
  sum_elements(tape, rows, Read<A>{values}, share, loss.mutable_data());
  tape.record(op, loss, [=](const A* d_loss) {
    for_each_element<B>(x.size(),
                        SavedSlope<T>{x.grad_sink(), slope, d_loss, static_cast<A>(share)});
  });
  return loss;
}

}  // namespace hyperexpert::detail
