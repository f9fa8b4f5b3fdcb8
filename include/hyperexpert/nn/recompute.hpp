#pragma once

// Recomputation trades a second forward for memory (Chen and others, arXiv 1604.06174).

#include <tuple>
#include <type_traits>

#include "hyperexpert/autodiff/rerun.hpp"
#include "hyperexpert/ops/scale.hpp"

namespace hyperexpert {
namespace detail {

/// The variables in a layer's result: itself, or an MoE layer's two.
template <class Result>
auto outputs_of(Result& result) {
  if constexpr (requires { result.router_loss; }) {
    return std::tie(result.output, result.router_loss);
  } else {
    static_assert(Operand<std::remove_const_t<Result>>,
                  "recompute: the layer must return a Variable, or an output and a router_loss");
    return std::tie(result);
  }
}

/// Gives a result of the second run the gradient that has reached the first run's.
template <class B, class T>
void hand_over(const Variable<B, T>& first, const Variable<B, T>& second) {
  require(first.shape() == second.shape(), "recompute: the layer gave shape ", first.shape(),
          " in its first run, but ", second.shape(), " in its second");
  if (const T* gradient = Rerun<B>::gradient_of(first)) pass_gradient(second, gradient);
}

}  // namespace detail

/// layer.forward(tape, x, more...), of which the tape keeps only x and the result: `backward` runs
/// the layer again, and gives the same gradients, bit for bit. The layer must stay where it is
/// until then. `more` is copied, so pass variables, not tensors.
template <class B, class L, Operand X, class... More>
auto recompute(Recorder<B>& tape, const L& layer, const X& input, const More&... more) {
  using Rerun = detail::Rerun<B>;
  const auto x = tape.use(input);
  const auto run = [&tape, own = &layer, x, more...] { return own->forward(tape, x, more...); };
  if (!Rerun::records(tape)) return run();

  const typename Rerun::Start start = Rerun::start(tape);
  decltype(run()) result;
  const auto outputs = detail::outputs_of(result);
  {
    const Rerun first(tape);
    result = run();
    std::apply([&](auto&... each) { (first.rescue(each), ...); }, outputs);
  }
  std::apply([&](auto&... each) { (Rerun::settle(tape, each), ...); }, outputs);

  constexpr std::size_t last = std::tuple_size_v<decltype(outputs)> - 1;
  const auto front = std::get<0>(outputs);
  const auto back = std::get<last>(outputs);
  const auto replay = [&tape, run, start, front, back](const void* /*gradient*/) {
    const Rerun second(tape, &start);
    const auto again = run();
    detail::hand_over(front, std::get<0>(detail::outputs_of(again)));
    if (last > 0) detail::hand_over(back, std::get<last>(detail::outputs_of(again)));
    second.backward();
  };
  // Either of two outputs may be the only one that a gradient reaches.
  if (last > 0) {
    tape.record("recompute", front, [replay, back](const void* gradient) {
      if (!back.has_grad()) replay(gradient);
    });
  }
  tape.record("recompute", back, replay);
  return result;
}

/// A temporary layer would be gone before its second run.
template <class B, class L, Operand X, class... More>
void recompute(Recorder<B>& tape, const L&& layer, const X& input, const More&... more) = delete;

}  // namespace hyperexpert
