#pragma once

// What is in a block's place, and whether a config can describe it as a stock block.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "hyperexpert/io/state_dict.hpp"
#include "hyperexpert/models/decoder_layer.hpp"
#include "hyperexpert/nn/gemma_hyper_expert.hpp"
#include "hyperexpert/pretrained/saved_config.hpp"
#include "hyperexpert/pretrained/stock_block.hpp"

namespace hyperexpert::detail {

using AnyTensors = std::map<std::string, AnyTensor>;

/// A shared tensor is there under each of its names.
HX_COLD AnyTensors by_name(const StateDict& state) {
  AnyTensors tensors;
  for (const Slot& slot : state.slots) {
    for (const std::string& name : slot.names) tensors.emplace(name, slot.tensor);
  }
  return tensors;
}

/// A HyperBlock, which has a form, or else a GemmaHyperExpert.
struct SavedBlock {
  AnyTensors tensors;
  std::optional<BlockForm> form;
  GemmaHyperExpertOptions expert;

  HX_COLD bool fits(const StockBlock& stock) const {
    if (!form) return false;
    BlockForm own = *form;
    own.router_norm_scale = stock.form.router_norm_scale;  // the weight can take up a difference
    std::size_t count = 0;
    for (const StockTensor& entry : stock.tensors) {
      for (const std::string& name : entry.parts) {
        if (!tensors.contains(name) || tensors.at(name).shape != entry.part_shape) return false;
        ++count;
      }
    }
    return own == stock.form && count == tensors.size();
  }
};

template <class B, class T>
SavedBlock saved_block(const DecoderLayer<B, T>& layer, Index number) {
  if (const auto* block = layer.block()) return {by_name(StateDict(*block)), block->form, {}};
  if (const auto* expert = layer.template block<GemmaHyperExpert<B, T>>())
    return {by_name(StateDict(*expert)), std::nullopt, expert->options()};
  fail("save_decoder: layer ", number,
       " holds a student that no folder can describe. Only a HyperBlock and a "
       "GemmaHyperExpert have a form in Python; save any other with hx::save");
}

/// Takes the widths of a block's dense MLP and of its first expert into the config.
HX_COLD void adopt_widths(SavedConfig& config, const SavedBlock& block) {
  if (const auto up = block.tensors.find("base.up.weight"); up != block.tensors.end())
    config.set_dense_width(up->second.shape[0]);
  if (const auto up = block.tensors.find("experts.0.up.weight"); up != block.tensors.end())
    config.set_expert_width(up->second.shape[0]);
}

/// Takes the widths of all layers' blocks into the config, if every layer is then stock.
HX_COLD void adopt_even_widths(SavedConfig& config, const std::vector<SavedBlock>& blocks) {
  SavedConfig even = config;
  for (const SavedBlock& block : blocks) adopt_widths(even, block);
  const ModelConfig current = even.current();
  for (Index layer = 0; const SavedBlock& block : blocks) {
    if (!block.fits(StockBlock(current, layer++, config.origin().expert_names))) return;
  }
  config = even;
}

}  // namespace hyperexpert::detail
