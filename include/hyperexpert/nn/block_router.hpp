#pragma once

// A teacher's router, in the forms that the common MoE families have.

#include <cstdint>
#include <optional>

#include "hyperexpert/nn/block_form.hpp"
#include "hyperexpert/ops/arithmetic.hpp"
#include "hyperexpert/ops/dispatch.hpp"
#include "hyperexpert/ops/top_k.hpp"

namespace hyperexpert::detail {

/// Each token's own selection bias: the router's, or −∞ outside the token's best groups.
template <class A>
struct CloseGroups {
  BlockForm form;
  Index size;  // of a group
  const A* scores;
  const A* bias;
  A* merits;  // [tokens, groups], scratch
  A* out;

  /// Whether entry a of the values comes before entry b, when the largest come first.
  template <class Value>
  HX_KERNEL static bool before(const Value& value, Index a, Index b) {
    return value(a) > value(b) || (value(a) == value(b) && a < b);
  }

  template <class Team>
  HX_KERNEL void operator()(Team team, Index token) const {
    const Index first = token * form.groups * size;
    const auto rank = [&](Index e) { return scores[first + e] + bias[e]; };
    const auto merit = [&](Index group) { return merits[token * form.groups + group]; };
    team.for_each(form.groups, [&](Index group) {
      A sum = 0;
      for (Index e = group * size; e < (group + 1) * size; ++e) {
        Index ahead = 0;
        for (Index i = 0; i < size; ++i) ahead += before(rank, group * size + i, e) ? 1 : 0;
        if (ahead < form.group_best) sum += rank(e);
      }
      merits[token * form.groups + group] = sum;
    });
    team.for_each(form.groups * size, [&](Index e) {
      Index ahead = 0;
      for (Index group = 0; group < form.groups; ++group)
        ahead += before(merit, group, e / size) ? 1 : 0;
      out[first + e] = ahead < form.top_groups ? bias[e] : -infinity<A>;
    });
  }
};

template <class T>
struct ExpertScales {
  const std::int32_t* chosen;
  const T* scales;
  Wide<T> factor;
  Wide<T>* out;

  HX_KERNEL void operator()(Index i) const { out[i] = factor * widen(scales[chosen[i]]); }
};

template <class T>
struct ExpertScalesBackward {
  SortByKey sorted;
  const Wide<T>* dy;
  Wide<T> factor;
  Sink<T> d_scales;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index e) const {
    const Index* own = sorted.order + sorted.starts[e];
    const Wide<T> sum =
        team.sum(sorted.starts[e + 1] - sorted.starts[e], [&](Index i) { return dy[own[i]]; });
    team.once([&] { d_scales.put(e, factor * sum); });
  }
};

/// factor · scales[chosen], where `sorted` is of the chosen ids.
template <class B, class T, class A = Wide<T>>
Variable<B, A> expert_scales(Recorder<B>& tape, const Variable<B, T>& scales, A factor,
                             const Variable<B, std::int32_t>& chosen, const SortByKey& sorted) {
  const auto y = output<A>(tape, chosen.shape(), scales);
  for_each_element<B>(y.size(),
                      ExpertScales<T>{chosen.data(), scales.data(), factor, y.mutable_data()});
  tape.record("expert_scales", y, [=](const A* dy) {
    for_each_row<B>(scales.size(), ceil_div(y.size(), scales.size()),
                    ExpertScalesBackward<T>{sorted, dy, factor, scales.grad_sink()});
  });
  return y;
}

template <class B, class T>
class BlockRouter {
  using A = Wide<T>;

 public:
  struct Routes {
    Variable<B, A> weights{};  // [tokens, top_k]
    Assignments rows{};
  };

  Linear<B, T> logits;

  BlockRouter(BlockTensors<B, T>& tensors, const BlockForm& form)
      : logits(tensors.linear("router", tensors.outputs("router"), form.d)),
        form_(form),
        selection_bias_(tensors.take("router.selection_bias", {experts()})),
        expert_scale_(tensors.take("router.expert_scale", {experts()})),
        ones_(full<B, T>({experts()}, 1)) {
    require(form.groups > 0 && experts() % form.groups == 0, "HyperBlock: its ", experts(),
            " experts do not make ", form.groups, " equal groups");
    require(0 < form.top_k && form.top_k <= experts(), "HyperBlock: top_k is ", form.top_k,
            ", but must be from 1 to the ", experts(), " experts");
  }

  Index experts() const { return logits.weight.shape()[0]; }

  Routes operator()(Recorder<B>& tape, const Variable<B, T>& u) const {
    const auto scores = affine<A>(tape, u, tape.use(logits.weight),
                                  logits.bias ? tape.use(*logits.bias) : Variable<B, T>{});
    const Choice<B, A> choice = choose(tape, scores);
    const SortByKey sorted = sort_ids(tape, choice.indices, experts());
    const auto scales =
        expert_scales(tape, expert_scale_ ? expert_scale_.on(tape) : tape.use(ones_),
                      static_cast<A>(form_.routed_scale), choice.indices, sorted);
    return {multiply(tape, choice.weights, scales), assign(tape, sorted, form_.top_k)};
  }

  void make_parameters() { expert_scale_.make_parameter(); }

  void visit(auto&& member) const {
    logits.visit(member);
    member("selection_bias", selection_bias_);
    member("expert_scale", expert_scale_);
  }

 private:
  Choice<B, A> choose(Recorder<B>& tape, const Variable<B, A>& values) const {
    const auto best = [&](const Variable<B, A>& from, const A* bias, Index stride) {
      return top_k(tape, from, form_.top_k, form_.sigmoid_scores, form_.renormalize, bias, stride,
                   1e-20);
    };
    A* bias = workspace<A>(tape, experts());
    selection_bias_ ? convert<B>(bias, selection_bias_->data(), experts())
                    : B::zero(bias, bytes_of<A>(experts()));
    if (form_.top_groups >= form_.groups) return best(values, bias, 0);

    const Index tokens = values.shape().rows();
    A* own = workspace<A>(tape, values.size());
    for_each_row<B>(
        tokens, experts() * experts(),
        CloseGroups<A>{form_, experts() / form_.groups, best(values.detach(), bias, 0).scores, bias,
                       workspace<A>(tape, tokens * form_.groups), own});
    return best(values, own, experts());
  }

  BlockForm form_;
  std::optional<Tensor<B, T>> selection_bias_;  // sways the choice, but not the weights
  BlockVector<B, T> expert_scale_;
  Tensor<B, T> ones_;
};

}  // namespace hyperexpert::detail
