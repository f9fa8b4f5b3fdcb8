#pragma once

// Turns a share of a model's MLP parameters into the width of every MLP.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "hyperexpert/shrink/neurons.hpp"
#include "hyperexpert/walk/walk.hpp"

namespace hyperexpert {

/// By layer: of the base, and then of each expert.
using ModelWidths = std::map<Index, std::vector<Index>>;

template <class B, class T>
std::vector<Index> widths_of(const HyperBlock<B, T>& block) {
  std::vector<Index> widths;
  widths.reserve(block.mlps.size());
  for (const auto& mlp : block.mlps) widths.push_back(mlp.width());
  return widths;
}

template <class B, class T>
ModelWidths widths_of(const Decoder<B, T>& model, const std::vector<Index>& layers) {
  ModelWidths all;
  for (const Index layer : layers) all[layer] = widths_of(model.block(layer));
  return all;
}

namespace detail {

/// 32 suits tensor cores and llama.cpp's blocks. Narrow MLPs need finer steps, though the stock
/// products of experts want rows of 16 bytes.
inline Index width_step(const ModelWidths& full, bool is_stock) {
  Index narrowest = 256;
  bool has_experts = false;
  for (const auto& [layer, widths] : full) {
    has_experts = has_experts || widths.size() > 1;
    for (const Index width : widths) narrowest = width > 0 ? std::min(narrowest, width) : narrowest;
  }
  const Index least = is_stock && has_experts ? std::clamp<Index>(narrowest / 2, 1, 8) : 1;
  return static_cast<Index>(
      std::bit_floor(static_cast<std::uint64_t>(std::max(narrowest / 8, least))));
}

}  // namespace detail

/// The same share of each MLP, as a stock config needs. A multiple of 256, which llama.cpp's
/// k-quants want, stays one if that costs at most 3 % of the width.
inline ModelWidths even_widths(ModelWidths full, double keep) {
  const Index step = detail::width_step(full, true);
  for (auto& entry : full) {
    for (Index& width : entry.second) {
      if (width == 0) continue;
      const auto asked = static_cast<Index>(keep * static_cast<double>(width) + 1e-6);
      require(asked >= step, "`keep` is ", keep, ", but an MLP of width ", width, " must keep ",
              step, " neurons");
      width = asked - asked % (width % 256 == 0 && asked % 256 * 100 <= 3 * asked ? 256 : step);
    }
  }
  return full;
}

/// The widths with the least predicted KL on these ids, from one budget over all the layers.
template <class B, class T>
ModelWidths budgeted_widths(
    ModelWidths full, double keep, const LayerSource<B, T>& teacher, const HostIds& ids,
    const std::vector<Tensor<EigenCpu, float>>& sensitivities,
    const OnPiece& on_piece = [](Index, Index) {}) {
  Walk<B, T> walk(teacher, {ids}, {.on_piece = on_piece});
  std::vector<WidthCosts> mlps;
  double parameters = 0;
  for (const auto& entry : full) {
    const Cache cache = walk.advance_to(entry.first);
    const PredictedKl<B, T> loss(cache, sensitivities.at(static_cast<std::size_t>(entry.first)));
    const auto layer = teacher.layer(entry.first);
    require(layer->block() != nullptr, "budgeted_widths: layer ", entry.first,
            " holds no HyperBlock");
    for (const WidthCosts& mlp : Neurons<B, T>(*layer->block(), cache, loss).costs()) {
      parameters += static_cast<double>(mlp.width() * mlp.per_neuron);
      mlps.push_back(mlp);
    }
  }
  const std::vector<Index> shared = share_widths(mlps, static_cast<Index>(keep * parameters + 1e-6),
                                                 detail::width_step(full, false));
  auto next = shared.begin();
  for (auto& entry : full) {
    for (Index& width : entry.second) width = *next++;
  }
  return full;
}

/// The same for a model in memory.
template <class B, class T>
ModelWidths budgeted_widths(ModelWidths full, double keep, const Decoder<B, T>& model,
                            const Tensor<B, std::int32_t>& ids,
                            const std::vector<Tensor<EigenCpu, float>>& sensitivities) {
  return budgeted_widths(std::move(full), keep, LayerSource<B, T>(model), copy_to<EigenCpu>(ids),
                         sensitivities);
}

}  // namespace hyperexpert
