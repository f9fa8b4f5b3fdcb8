#pragma once

// A student of a given size: narrowed MLPs, and beside them fresh parts for what those lose.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "hyperexpert/shrink/neurons.hpp"

namespace hyperexpert {

struct StudentSize {
  Index parameters = 0;        // the most values in all of its tensors
  Index multiple = 8;          // of each narrowed width
  double generator_share = 0;  // of the parameters; it also gets what rounding the widths leaves
  Index rank = 1;              // of the generated expert
  double base_share = 0;       // for a fresh base, in an MoE block that has no shared expert
  std::uint64_t seed = 0;
  GeneratorForm form = GeneratorForm::reference;
};

namespace detail {

/// A generator with c codes that adds nothing until it is trained.
template <class B, class T>
NamedTensors<B, T> fresh_generator(Index d, Index c, const StudentSize& size, Rng& rng) {
  const auto spread = [](Index inputs) { return 1 / std::sqrt(static_cast<double>(inputs)); };
  const bool gated = size.form == GeneratorForm::gated;
  const Shape shape = gated ? Shape{size.rank * c, d} : Shape{size.rank * d, c};
  return {{"enc.weight", randn<B, T>({c, d}, rng, spread(d))},
          {"enc.bias", randn<B, T>({c}, rng, 0.5)},
          {concat(name_of_g_u(size.form), ".weight"),
           randn<B, T>(shape, rng, spread(gated ? d : d * c))},
          {concat(name_of_g_v(size.form), ".weight"), zeros<B, T>(shape)}};
}

/// Likewise a base, for an MoE block that has none.
template <class B, class T>
NamedTensors<B, T> fresh_base(const HyperBlock<B, T>& teacher, const StudentSize& size, Rng& rng) {
  const Index d = teacher.form.d;
  const auto share = static_cast<Index>(size.base_share * static_cast<double>(size.parameters));
  NamedTensors<B, T> parts;
  const Index width = share / (3 * d) / size.multiple * size.multiple;
  if (width > 0 && teacher.mlps.front().width() == 0) {
    Recorder<B>& tape = inference_recorder<B>();
    const Scope<B> scratch(tape);
    const auto gains = copy_to<EigenCpu>(cast<float>(teacher.norm.gains(tape).to_tensor()));
    for (const char* name : {"base.up.weight", "base.gate.weight"})
      parts[name] = randn<B, T>({width, d}, rng, 1 / double{as_vector(gains.data(), d).norm()});
    parts["base.down.weight"] = zeros<B, T>({d, width});
  }
  return parts;
}

template <class B, class T>
Index count_values(const NamedTensors<B, T>& tensors) {
  Index count = 0;
  for (const auto& entry : tensors) count += entry.second.size();
  return count;
}

}  // namespace detail

/// The student of this size with the least predicted KL before training. `costs` are those of
/// `neurons`. A token reads no more of its parameters than of the teacher's. One with a generator
/// is as large as one without, to within a code, so that the two can be compared.
template <class B, class T>
HyperBlock<B, T> within_budget(const Neurons<B, T>& neurons, std::vector<WidthCosts> costs,
                               const StudentSize& size) {
  detail::require_positive("within_budget", "rank", size.rank);
  detail::require_positive("within_budget", "multiple", size.multiple);
  detail::require_fraction("within_budget", "generator_share", size.generator_share);
  detail::require_fraction("within_budget", "base_share", size.base_share);
  const HyperBlock<B, T>& teacher = neurons.teacher();
  Rng rng(size.seed);
  NamedTensors<B, T> tensors = detail::fresh_base(teacher, size, rng);
  const Index per_code = (2 * size.rank + 1) * teacher.form.d + 1;
  const Index least_codes =
      static_cast<Index>(size.generator_share * static_cast<double>(size.parameters)) / per_code;
  const Index base = detail::count_values(tensors);
  const Index added = base + least_codes * per_code;

  Index room = size.parameters - detail::count_values(teacher.tensors());
  for (const WidthCosts& mlp : costs) room += mlp.width() * mlp.per_neuron;
  const auto size_of = [&](const std::vector<Index>& widths) {
    Index total = 0;
    for (std::size_t i = 0; i < widths.size(); ++i) total += widths[i] * costs[i].per_neuron;
    return total;
  };
  const Index plain = size_of(share_widths(costs, room, size.multiple));

  // Every token reads the fresh parts, so each of its experts gives up a share of their size. A
  // generator may grow by less than one step of the widths.
  for (WidthCosts& mlp : costs) {
    if (!mlp.removable || added == 0) continue;
    const Index most = added + (least_codes > 0 ? size.multiple * mlp.per_neuron : 0);
    const Index widest = mlp.width() - detail::ceil_div(most, teacher.form.top_k * mlp.per_neuron);
    mlp.kl.resize(
        static_cast<std::size_t>(std::max<Index>(widest, 0) / size.multiple * size.multiple + 1));
  }
  const std::vector<Index> widths = share_widths(costs, plain - added, size.multiple);
  if (least_codes > 0) {
    Index step = 0;
    for (const WidthCosts& mlp : costs) step = std::max(step, size.multiple * mlp.per_neuron);
    const Index left = std::min(plain - added - size_of(widths), step);
    tensors.merge(
        detail::fresh_generator<B, T>(teacher.form.d, least_codes + left / per_code, size, rng));
  }
  tensors.merge(neurons.narrowed(widths).tensors());
  return {teacher.form, std::move(tensors)};
}

}  // namespace hyperexpert
