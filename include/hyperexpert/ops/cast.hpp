#pragma once

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert {
namespace detail {

template <class To, class From>
struct CastInto {
  Sink<To> out;
  const From* in;
  HX_KERNEL void operator()(Index i) const { out.put(i, static_cast<Wide<To>>(widen(in[i]))); }
};

}  // namespace detail

/// x in another scalar type, with the gradient converted back.
template <class To, class B, Operand X>
Variable<B, To> cast(Recorder<B>& tape, const X& input) {
  using From = ScalarOf<X>;
  const auto x = tape.use(input);
  if constexpr (std::same_as<To, From>) {
    return x;
  } else {
    const auto y = output<To>(tape, x.shape(), x);
    for_each_element<B>(x.size(), detail::CastInto<To, From>{{y.mutable_data()}, x.data()});
    tape.record("cast", y, [=](const To* dy) {
      for_each_element<B>(x.size(), detail::CastInto<From, To>{x.grad_sink(), dy});
    });
    return y;
  }
}

}  // namespace hyperexpert
