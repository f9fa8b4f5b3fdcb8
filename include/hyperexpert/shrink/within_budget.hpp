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
  double generator_share = 0;  // of the parameters
  Index rank = 1;              // of the generated expert
  double base_share = 0;       // for a fresh base, in an MoE block that has no shared expert
  std::uint64_t seed = 0;
};

namespace detail {

/// The tensors of a generator and a base that add nothing until they are trained.
template <class B, class T>
NamedTensors<B, T> fresh_parts(const HyperBlock<B, T>& teacher, const StudentSize& size) {
  const Index d = teacher.form.d;
  const auto units = [&](double share, Index each) {
    return static_cast<Index>(share * static_cast<double>(size.parameters)) / each;
  };
  const auto spread = [](Index inputs) { return 1 / std::sqrt(static_cast<double>(inputs)); };
  Rng rng(size.seed);
  NamedTensors<B, T> parts;
  if (const Index c = units(size.generator_share, (2 * size.rank + 1) * d + 1); c > 0) {
    parts = {{"enc.weight", randn<B, T>({c, d}, rng, spread(d))},
             {"enc.bias", randn<B, T>({c}, rng, 0.5)},
             {"g_u.weight", randn<B, T>({size.rank * d, c}, rng, spread(d * c))},
             {"g_v.weight", zeros<B, T>({d * size.rank, c})}};
  }
  const Index width = units(size.base_share, 3 * d) / size.multiple * size.multiple;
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
/// `neurons`. A token reads no more of its parameters than of the teacher's.
template <class B, class T>
HyperBlock<B, T> within_budget(const Neurons<B, T>& neurons, std::vector<WidthCosts> costs,
                               const StudentSize& size) {
  detail::require_positive("within_budget", "rank", size.rank);
  detail::require_positive("within_budget", "multiple", size.multiple);
  detail::require_fraction("within_budget", "generator_share", size.generator_share);
  detail::require_fraction("within_budget", "base_share", size.base_share);
  const HyperBlock<B, T>& teacher = neurons.teacher();
  NamedTensors<B, T> tensors = detail::fresh_parts(teacher, size);
  const Index added = detail::count_values(tensors);

  Index room = size.parameters - added - detail::count_values(teacher.tensors());
  for (WidthCosts& mlp : costs) {
    room += mlp.width() * mlp.per_neuron;
    if (!mlp.removable || added == 0) continue;
    // Every token reads the fresh parts, so each of its experts gives up a share of their size.
    const Index widest = mlp.width() - detail::ceil_div(added, teacher.form.top_k * mlp.per_neuron);
    mlp.kl.resize(
        static_cast<std::size_t>(std::max<Index>(widest, 0) / size.multiple * size.multiple + 1));
  }
  tensors.merge(neurons.narrowed(share_widths(costs, room, size.multiple)).tensors());
  return {teacher.form, std::move(tensors)};
}

}  // namespace hyperexpert
