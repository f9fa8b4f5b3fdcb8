#pragma once

// Where a stock checkpoint keeps each tensor of a HyperBlock. Loading and saving read one list.

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "hyperexpert/pretrained/model_config.hpp"

namespace hyperexpert::detail {

/// A tensor of a file, named within its layer, which is one or more of a block's, end to end.
struct StockTensor {
  std::string name;
  Shape shape;
  std::vector<std::string> parts;
  Shape part_shape;
};

class StockBlock {
 public:
  BlockForm form;
  std::vector<StockTensor> tensors;

  HX_COLD StockBlock(const ModelConfig& config, Index layer, const ExpertNames& names)
      : form(config.block_form(layer)) {
    const Family& family = config.family();
    add(family.is_gemma ? "pre_feedforward_layernorm.weight" : "post_attention_layernorm.weight",
        "norm.weight", {form.d});
    if (family.is_gemma) add("post_feedforward_layernorm.weight", "post_norm.weight", {form.d});
    if (config.has_dense_mlp(layer))
      add_dense_mlp(config.keys().size("intermediate_size"), config.keys().flag("mlp_bias"));
    if (!config.has_experts(layer)) return;

    const Index experts = config.count("num_experts");
    add_experts(names, experts, config.keys().size(config.expert_width_key()));
    if (!family.is_gemma4) return;
    add("router.scale", "router_norm.weight", {form.d});
    add("router.per_expert_scale", "router.expert_scale", {experts});
    add("pre_feedforward_layernorm_2.weight", "routed_norm.weight", {form.d});
    add("post_feedforward_layernorm_1.weight", "base_post_norm.weight", {form.d});
    add("post_feedforward_layernorm_2.weight", "routed_post_norm.weight", {form.d});
  }

 private:
  void add(std::string name, std::string part, const Shape& shape) {
    tensors.push_back({std::move(name), shape, {std::move(part)}, shape});
  }

  void add_dense_mlp(Index width, bool has_bias) {
    for (const std::string_view part : {"gate", "up", "down"}) {
      const Shape shape = part == "down" ? Shape{form.d, width} : Shape{width, form.d};
      add(concat("mlp.", part, "_proj.weight"), concat("base.", part, ".weight"), shape);
      if (has_bias)
        add(concat("mlp.", part, "_proj.bias"), concat("base.", part, ".bias"), {shape[0]});
    }
  }

  void add_experts(const ExpertNames& names, Index experts, Index width) {
    const Index d = form.d;
    add(std::string(names.router), "router.weight", {experts, d});
    StockTensor in{std::string(names.gate), {experts, 2 * width, d}, {}, {width, d}};
    StockTensor out{std::string(names.down), {experts, d, width}, {}, {d, width}};
    for (Index e = 0; e < experts; ++e) {
      const auto place = [&](std::string_view name, const char* part, StockTensor& stack) {
        const std::string own = concat("experts.", e, '.', part, ".weight");
        const std::size_t mark = name.find('#');
        if (mark == std::string_view::npos) return stack.parts.push_back(own);
        add(concat(name.substr(0, mark), e, name.substr(mark + 1)), own, stack.part_shape);
      };
      place(names.gate, "gate", in);
      place(names.up, "up", in);
      place(names.down, "down", out);
    }
    if (!in.parts.empty()) tensors.insert(tensors.end(), {in, out});
  }
};

}  // namespace hyperexpert::detail
