#pragma once

// A model's tensors under its folder's names, for one file: any of its layers, or its ends.

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/io/weights.hpp"
#include "hyperexpert/pretrained/saved_block.hpp"

namespace hyperexpert::detail {

/// The parts end to end, with no copy.
HX_COLD AnyTensor stacked(const StockTensor& stock, const AnyTensors& tensors) {
  std::vector<AnyTensor> parts;
  parts.reserve(stock.parts.size());
  for (const std::string& name : stock.parts) parts.push_back(tensors.at(name));
  const Index size = stock.part_shape.size();
  const Index bytes = stored_type(parts.front().dtype).bytes;
  return {parts.front().dtype, stock.shape, [=](void* to, Index first, Index count) {
            for (Index at = first; at < first + count;) {
              const Index run = std::min(size - at % size, first + count - at);
              parts[static_cast<std::size_t>(at / size)].read(
                  static_cast<char*>(to) + (at - first) * bytes, at % size, run);
              at += run;
            }
          }};
}

/// factor · tensor, in fp32.
HX_COLD AnyTensor times(const AnyTensor& tensor, double factor) {
  const OutputTensor plain = converted(as_output(tensor), Stored::f32);
  return {DType::fp32, tensor.shape, [=](void* to, Index first, Index count) {
            plain.read(to, first, count);
            for (float& value : std::span(static_cast<float*>(to), static_cast<std::size_t>(count)))
              value = static_cast<float>(factor * value);
          }};
}

/// It holds handles, so the weights must last until the file is written. Writing a model's weight
/// that is not finite throws.
class SavedTensors {
 public:
  SafetensorsWriter file;

  /// The config's widths say which blocks are stock. With no type, tensors keep their own.
  explicit SavedTensors(const SavedConfig& config, std::optional<Stored> type = {})
      : origin_(&config.origin()), config_(config.current()), type_(type) {}

  /// The embedding, the last norm and any head, under a Decoder's names.
  HX_COLD void add_ends(const AnyTensors& tensors) {
    const Index d = config_.keys().size("hidden_size");
    const Shape matrix{config_.keys().size("vocab_size"), d};
    for (const auto& [name, tensor] : tensors) {
      if (name.starts_with("model.layers.")) continue;
      const bool is_head = name == "lm_head.weight";
      require_described(name,
                        (is_head || name.starts_with("model.")) &&
                            tensor.shape == (name == "model.norm.weight" ? Shape{d} : matrix));
      if (!is_head || !config_.ties_head()) add(origin_->name_of(name), tensor);
    }
  }

  /// A wrapper's other models, such as its vision tower, byte for byte.
  HX_COLD void add_foreign() {
    pass_on([&](const std::string& name) { return origin_->is_foreign(name); });
  }

  /// All of the origin's tensors that lie in no layer, byte for byte.
  HX_COLD void add_stored_ends() {
    pass_on(
        [&](const std::string& name) { return !name.starts_with(origin_->prefix + "layers."); });
  }

  // These three return the block's description for SavedConfig::describe.

  /// The origin's layer, byte for byte.
  HX_COLD Json add_stored_layer(Index layer) {
    const std::string prefix = origin_->layer_prefix(layer);
    pass_on([&](const std::string& name) { return name.starts_with(prefix); });
    const JsonFields blocks = origin_->config.text().part("hyperexpert").part("blocks");
    return blocks.json().value(std::to_string(layer), Json());
  }

  template <class B, class T>
  Json add_layer(Index number, const DecoderLayer<B, T>& layer) {
    add_attention(number, by_name(StateDict(layer)));
    return add_block(number, saved_block(layer, number));
  }

  HX_COLD Json add_block(Index layer, SavedBlock block) {
    if (!block.form) return add_expert(layer, block);
    const StockBlock stock(config_, layer, origin_->expert_names);
    if (!block.fits(stock)) return add_hyper_block(layer, block.tensors, *block.form);
    set_router_norm_scale(block.tensors, *block.form, stock.form.router_norm_scale);
    for (const StockTensor& entry : stock.tensors)
      add(origin_->layer_prefix(layer) + entry.name, stacked(entry, block.tensors));
    return nullptr;
  }

 private:
  static void require_described(const std::string& name, bool is_described) {
    require(is_described, "save_decoder: the model's ", quote(name),
            " was added, removed or resized, so its config does not describe it and the folder "
            "would not open; save the model with hx::save");
  }

  HX_COLD void add(const std::string& name, const AnyTensor& tensor, bool keeps_type = false) {
    OutputTensor out = as_output(tensor);
    const bool converts = type_ && !keeps_type && *type_ != out.type.kind;
    if (converts) out = converted(out, *type_);
    file.add(name, refusing(Refused::nan_or_infinity, out,
                            concat("save_decoder: ", quote(name), " is not finite",
                                   converts ? concat(" as ", out.type.safetensors) : "",
                                   ", so nothing was saved; if training has diverged, lower its "
                                   "learning rate")));
  }

  void pass_on(const auto& is_wanted) {
    for (const std::string& name : origin_->weights.names()) {
      if (is_wanted(name)) file.add(name, passed_on(stored(origin_->weights, name)));
    }
  }

  /// All of a layer's tensors but its block's.
  HX_COLD void add_attention(Index layer, const AnyTensors& tensors) {
    const std::string prefix = origin_->layer_prefix(layer);
    const Safetensors before = origin_->weights.under(prefix);
    for (const auto& [name, tensor] : tensors) {
      if (name.starts_with("block.")) continue;
      require_described(prefix + name, before.contains(name) && before.shape(name) == tensor.shape);
      add(prefix + name, tensor);
    }
    for (const std::string& name : before.names()) {
      if (name == "layer_scalar" || (name.starts_with("self_attn.") && !name.ends_with("inv_freq")))
        require_described(prefix + name, tensors.contains(name));
    }
  }

  HX_COLD static void set_router_norm_scale(AnyTensors& tensors, BlockForm& form, double scale) {
    const double factor = std::exchange(form.router_norm_scale, scale) / scale;
    if (factor == 1) return;
    const auto weight = tensors.find("router_norm.weight");
    require(
        weight != tensors.end() && form.norm_offset == 0,
        "save_decoder: a folder holds a router_norm_scale only in a router_norm with no offset");
    weight->second = times(weight->second, factor);
  }

  std::string block_prefix(Index layer) const {
    return origin_->block_prefix(layer, config_.family().block_home);
  }

  HX_COLD Json add_hyper_block(Index layer, AnyTensors& tensors, BlockForm& own) {
    set_router_norm_scale(tensors, own, 1);
    Json form = Json::parse(form_text(own));
    form.erase("router_norm_scale");
    Json shapes = Json::object();
    const std::string prefix = block_prefix(layer);
    for (const auto& [name, tensor] : tensors) {
      // Rounding these would change which experts are chosen.
      add(prefix + name, tensor, name == "router_norm.weight" || name == "router.selection_bias");
      shapes[name] = std::vector(tensor.shape.begin(), tensor.shape.end());
    }
    return {{"form", form}, {"shapes", shapes}};
  }

  HX_COLD Json add_expert(Index layer, const SavedBlock& block) {
    const std::string prefix = block_prefix(layer) + "expert.";
    for (const auto& [name, tensor] : block.tensors) add(prefix + name, tensor);
    const GemmaHyperExpertOptions& own = block.expert;
    Json sizes{
        {"d", own.d}, {"c", own.c}, {"r", own.r}, {"b", own.b}, {"normalize", own.normalize}};
    if (own.form != GeneratorForm::reference) sizes["form"] = std::string(to_string(own.form));
    if (own.top_k > 0) sizes["top_k"] = own.top_k;
    return {{"expert", sizes}};
  }

  const ModelFolder* origin_;
  ModelConfig config_;
  std::optional<Stored> type_;
};

}  // namespace hyperexpert::detail
