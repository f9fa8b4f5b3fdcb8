#pragma once

#include "hyperexpert/ops/ids.hpp"
#include "hyperexpert/ops/softmax.hpp"

namespace hyperexpert {
namespace detail {

template <class T>
struct TargetRows {
  Index rows;
  Index classes;
  const T* logits;
  const std::int32_t* targets;
  Softmax<Wide<T>>* softmax;  // [rows]
  Wide<T>* share;             // 1 / the number of targets that count

  HX_KERNEL bool counts(Index row) const { return targets[row] >= 0 && targets[row] < classes; }
};

template <class T>
struct SoftmaxRows {
  TargetRows<T> in;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const auto softmax = Softmax<Wide<T>>::of(team, in.logits + row * in.classes, in.classes);
    team.once([&] { in.softmax[row] = softmax; });
  }
};

template <class T>
struct MeanCrossEntropy {
  TargetRows<T> in;
  Wide<T>* loss;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index /*row*/) const {
    const double count = team.sum(in.rows, [&](Index row) { return in.counts(row) ? 1.0 : 0.0; });
    const double total = team.sum(in.rows, [&](Index row) -> double {
      if (!in.counts(row)) return 0;
      return -in.softmax[row].log_probability(widen(in.logits[row * in.classes + in.targets[row]]));
    });
    team.once([&] {
      const double share = count > 0 ? 1 / count : 0;
      *in.share = static_cast<Wide<T>>(share);
      *loss = static_cast<Wide<T>>(total * share);
    });
  }
};

/// d logits = (softmax − one-hot) / count
template <class T>
struct CrossEntropyBackward {
  TargetRows<T> in;
  const Wide<T>* d_loss;
  Sink<T> d_logits;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    using A = Wide<T>;
    const Softmax<A> softmax = in.softmax[row];
    const std::int32_t target = in.targets[row];
    const bool counts = in.counts(row);
    const A factor = *d_loss * *in.share;
    team.for_each(in.classes, [&](Index i) {
      const Index at = row * in.classes + i;
      const A hot = select(static_cast<std::int32_t>(i) == target, A{1}, A{0});
      d_logits.put(
          at, select(counts, factor * (softmax.probability(widen(in.logits[at])) - hot), A{0}));
    });
  }
};

}  // namespace detail

/// The mean of −log softmax(logits[..., :])[targets[...]] over the targets that are not
/// `ignore_index`, or 0 if all are, as a Wide<T> of rank 0.
template <class B, Operand X, Operand Ids>
auto cross_entropy(Recorder<B>& tape, const X& input, const Ids& target_ids) {
  using T = ScalarOf<X>;
  using A = Wide<T>;
  static_assert(std::same_as<ScalarOf<Ids>, std::int32_t>,
                "targets must be a tensor of std::int32_t");
  const auto logits = tape.use(input);
  const auto targets = tape.use(target_ids);
  const Index classes = logits.shape().width();
  require(logits.shape() == targets.shape().appended(classes),
          "cross_entropy: the logits have shape ", logits.shape(), " and the targets ",
          targets.shape(), ", but they must be [..., classes] and [...]");
  require(logits.size() > 0, "cross_entropy: the batch of shape ", logits.shape(), " is empty");
  detail::check_ids("cross_entropy: the target", targets, classes, true);

  const auto loss = output<A>(tape, {}, logits);
  const detail::TargetRows<T> in{targets.size(),
                                 classes,
                                 logits.data(),
                                 targets.data(),
                                 workspace<detail::Softmax<A>>(tape, targets.size()),
                                 workspace<A>(tape, 1)};
  for_each_row<B>(in.rows, classes, detail::SoftmaxRows<T>{in});
  for_each_row<B>(1, in.rows, detail::MeanCrossEntropy<T>{in, loss.mutable_data()});
  tape.record("cross_entropy", loss, [=](const A* d_loss) {
    for_each_row<B>(in.rows, classes,
                    detail::CrossEntropyBackward<T>{in, d_loss, logits.grad_sink()});
  });
  return loss;
}

}  // namespace hyperexpert
