#pragma once

// A config.json of transformers 4 or 5, read as that library reads it.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/io/safetensors.hpp"
#include "hyperexpert/models/decoder_options.hpp"
#include "hyperexpert/pretrained/families.hpp"
#include "hyperexpert/pretrained/rope_scaling.hpp"

namespace hyperexpert::detail {

/// A config's `eos_token_id` is one id, or a list.
HX_COLD void add_end_ids(const JsonFields& config, std::vector<Index>& ids) {
  for (const Json& id : config.json().value("eos_token_id", Json())) {
    if (id.is_number_integer() && std::count(ids.begin(), ids.end(), id.get<Index>()) == 0)
      ids.push_back(id.get<Index>());
  }
}

class ModelConfig {
 public:
  HX_COLD explicit ModelConfig(JsonFields whole)
      : whole_(std::move(whole)),
        text_(is_wrapper() ? whole_.part("text_config") : whole_),
        family_(&find_family()),
        keys_(read_keys(), text_.place()) {
    for (const JsonFields* fields : {&whole_, &text_, &keys_}) refuse_unsupported(*fields);
    if (!family_->is_gemma4 && !text_.part("per_layer_config").json().empty())
      text_.refuse("per_layer_config", "layers that differ are implemented only for gemma4_text");
  }

  const JsonFields& whole() const { return whole_; }
  const JsonFields& text() const { return text_; }  // the language model's part
  const JsonFields& keys() const { return keys_; }  // those that the family reads, with defaults
  const Family& family() const { return *family_; }

  bool is_wrapper() const {
    return std::count(wrapper_types.begin(), wrapper_types.end(), whole_.text("model_type")) > 0;
  }

  Index depth() const { return count("num_hidden_layers"); }

  /// A number of layers or of experts.
  Index count(const char* key) const {
    constexpr Index most = 100'000;
    if (keys_.size(key) > most) keys_.refuse(key, "the limit is ", most);
    return keys_.size(key);
  }

  HX_COLD DecoderOptions decoder_options() const {
    const Index d = keys_.size("hidden_size");
    const Index vocabulary = keys_.size("vocab_size");
    DecoderOptions options{.vocab_size = vocabulary,
                           .n_embd = d,
                           .eps = keys_.real("rms_norm_eps"),
                           .norm_offset = family_->norm_offset,
                           .tied_head = ties_head(),
                           .embedding_multiplier = family_->is_gemma
                                                       ? std::sqrt(static_cast<double>(d))
                                                       : keys_.real("embedding_multiplier", 1),
                           .logit_multiplier = 1 / keys_.positive("logits_scaling", 1),
                           // Gemma 3's wrapper has a head of its own, with no cap.
                           .logit_cap = whole_.text("model_type") == "gemma3"
                                            ? 0
                                            : keys_.positive("final_logit_softcapping", 0),
                           .padding_id = token("pad_token_id", vocabulary),
                           .start_id = token("bos_token_id", vocabulary),
                           .context = keys_.whole("max_position_embeddings", 0)};
    options.needs_start = family_->is_gemma && options.start_id >= 0;
    for (const JsonFields* fields : {&keys_, &whole_}) add_end_ids(*fields, options.end_ids);
    for (Index layer = 0; layer < depth(); ++layer) options.layers.push_back(layer_options(layer));
    if (const double noise = keys_.real("router_jitter_noise", 0); noise != 0)
      options.untrainable =
          concat("the config's router_jitter_noise is ", noise, ", which is not implemented");
    return options;
  }

  /// Wrappers differ in which of their two configs decides.
  bool ties_head() const {
    const char* key = "tie_word_embeddings";
    const std::string type = whole_.text("model_type");
    if (type.starts_with("llava")) return whole_.flag(key) || keys_.flag(key);
    return whole_.flag(key, type == "mistral3" || keys_.flag(key));
  }

  bool has_experts(Index layer) const {
    if (family_->is_gemma4) return keys_.flag("enable_moe_block");
    const Json dense = keys_.list("mlp_only_layers");
    return keys_.whole("num_experts", 0) > 0 &&
           (layer + 1) % keys_.size("decoder_sparse_step", 1) == 0 &&
           std::find(dense.begin(), dense.end(), Json(layer)) == dense.end();
  }

  bool has_dense_mlp(Index layer) const { return family_->is_gemma4 || !has_experts(layer); }

  const char* expert_width_key() const {
    return keys_.json().contains("moe_intermediate_size") ? "moe_intermediate_size"
                                                          : "intermediate_size";
  }

  HX_COLD BlockForm block_form(Index layer) const {
    BlockForm form{.d = keys_.size("hidden_size"),
                   .eps = keys_.real("rms_norm_eps"),
                   .norm_offset = family_->norm_offset,
                   .activation = activation(),
                   .multiplier = keys_.real("residual_multiplier", 1)};
    if (!has_experts(layer)) return form;
    form.top_k = keys_.size(family_->is_gemma4 ? "top_k_experts" : "num_experts_per_tok");
    form.renormalize = !keys_.json().contains("norm_topk_prob") || keys_.flag("norm_topk_prob");
    if (family_->is_gemma4) form.router_norm_scale = 1 / std::sqrt(static_cast<double>(form.d));
    return form;
  }

 private:
  HX_COLD const Family& find_family() const {
    const std::string outer = whole_.text("model_type");
    const std::string type = text_.text("model_type", outer.starts_with("llava") ? "llama"
                                                      : outer == "mistral3"      ? "mistral"
                                                                                 : outer + "_text");
    std::string known;
    for (const Family& family : families) {
      if (family.model_type == type) return family;
      known += concat(known.empty() ? "" : ", ", family.model_type);
    }
    text_.refuse("model_type", "a Decoder holds only ", known, ", alone or inside ",
                 list_names({wrapper_types.begin(), wrapper_types.end()}));
  }

  HX_COLD Json read_keys() const {
    Json keys = Json::parse(common_keys);
    keys.update(Json::parse(family_->keys));
    for (auto key = keys.begin(); key != keys.end(); ++key) {
      // Null turns a setting off, but asks for the default of a group of settings.
      if (key->is_object() ? text_.has(key.key()) : text_.json().contains(key.key()))
        *key = text_.json()[key.key()];
    }
    if (keys.contains("num_experts") && text_.has("num_local_experts"))
      keys["num_experts"] = text_.size("num_local_experts");
    return keys;
  }

  HX_COLD static void refuse_unsupported(const JsonFields& fields) {
    for (const auto& [key, harmless, what] : unsupported_keys) {
      if (!fields.has(key)) continue;
      const Json values = Json::parse(harmless);
      if (std::find(values.begin(), values.end(), fields.json()[key]) == values.end())
        fields.refuse(key, "a Decoder does not implement ", what);
    }
  }

  /// −1 for none. An embedding counts a negative id from its end.
  Index token(const char* key, Index vocabulary) const {
    const Json& value = keys_.json()[key];
    const Index id = value.is_number_integer() ? value.get<Index>() : vocabulary;
    return id >= vocabulary || id < -vocabulary ? -1 : (id + vocabulary) % vocabulary;
  }

  HX_COLD Activation activation() const {
    const std::map<std::string, Activation> known{{"silu", Activation::silu},
                                                  {"swish", Activation::silu},
                                                  {"relu", Activation::relu},
                                                  {"gelu", Activation::gelu},
                                                  {"gelu_new", Activation::gelu_tanh},
                                                  {"gelu_fast", Activation::gelu_tanh},
                                                  {"gelu_pytorch_tanh", Activation::gelu_tanh}};
    const char* key = family_->is_gemma ? "hidden_activation" : "hidden_act";
    const auto found = known.find(keys_.text(key));
    if (found == known.end())
      keys_.refuse(key, "only silu, relu and the two forms of gelu are implemented");
    return found->second;
  }

  HX_COLD bool slides(Index layer) const {
    if (family_->is_gemma4 && layer + 1 == depth()) return false;
    if (keys_.has("layer_types")) {
      const Json types = keys_.list("layer_types");
      if (std::ssize(types) != depth())
        keys_.refuse("layer_types", "there are ", depth(), " layers");
      const Json& type = types[static_cast<std::size_t>(layer)];
      if (type != "sliding_attention" && type != "full_attention")
        keys_.refuse("layer_types", type, " is not implemented");
      return type == "sliding_attention";
    }
    if (family_->is_gemma) return (layer + 1) % keys_.size("sliding_window_pattern", 6) != 0;
    return keys_.has("sliding_window") && keys_.flag("use_sliding_window", true) &&
           layer >= keys_.whole("max_window_layers", 0);
  }

  /// Gemma 4's layers with no window have heads of their own, which configs give in two ways.
  HX_COLD JsonFields own_heads(Index layer) const {
    if (family_->is_gemma4 && !text_.json().contains("per_layer_config") && !slides(layer)) {
      Json own{{"head_dim", keys_.size("global_head_dim")}};
      if (keys_.flag("attention_k_eq_v") && keys_.has("num_global_key_value_heads"))
        own["num_key_value_heads"] = keys_.size("num_global_key_value_heads");
      return {own, keys_.place()};
    }
    const JsonFields all = keys_.part("per_layer_config");
    for (const std::string& number : all.keys()) {
      if (std::atoll(number.c_str()) != layer) continue;
      JsonFields own = all.part(number);
      for (const std::string& key : own.keys()) {
        if (key != "head_dim" && key != "num_key_value_heads")
          own.refuse(key, "only a layer's heads can differ");
      }
      return own;
    }
    return {Json::object(), keys_.place()};
  }

  /// transformers 4 spreads them over several keys, and 5 may give a set for each type of layer.
  HX_COLD JsonFields rope_parameters(bool sliding) const {
    const bool is_local = sliding && family_->is_gemma;
    const auto of_layer = [&](const JsonFields& sets) {
      if (!sets.has("full_attention") && !sets.has("sliding_attention")) return sets;
      return sets.part(sliding ? "sliding_attention" : "full_attention");
    };
    const JsonFields older = keys_.part("rope_scaling");
    const bool is_old = !older.json().empty() && (!is_local || older.has("sliding_attention"));
    const JsonFields newer = of_layer(keys_.part("rope_parameters"));
    // rope_scaling takes the place of rope_parameters, but Gemma 3 merges the two.
    Json merged =
        is_old && family_->is_gemma && !family_->is_gemma4 ? newer.json() : Json::object();
    merged.update(is_old ? of_layer(older).json() : newer.json());
    const JsonFields given(merged, is_old ? older.place() : newer.place());

    Json all = given.json();
    if (!given.has("rope_theta")) {
      const JsonFields full = keys_.part("rope_parameters").part("full_attention");
      all["rope_theta"] = is_local ? keys_.positive("rope_local_base_freq")
                                   : full.positive("rope_theta", keys_.positive("rope_theta", 1e4));
    }
    if (!given.has("partial_rotary_factor"))
      all["partial_rotary_factor"] = keys_.real("partial_rotary_factor", 1);
    const char* context = "original_max_position_embeddings";
    all[context] =
        keys_.real(context, given.real(context, keys_.real("max_position_embeddings", 0)));
    return {all, given.place()};
  }

  HX_COLD DecoderLayerOptions layer_options(Index layer) const {
    const Index d = keys_.size("hidden_size");
    const Index heads = keys_.size("num_attention_heads");
    const JsonFields own = own_heads(layer);
    const Index key_heads =
        own.size("num_key_value_heads", keys_.size("num_key_value_heads", heads));
    if (heads % key_heads != 0)
      keys_.refuse("num_attention_heads", "the ", key_heads,
                   " of num_key_value_heads do not divide it");
    if (heads > d && !keys_.has("head_dim"))
      keys_.refuse("num_attention_heads", "hidden_size is only ", d);
    const Index head_dim = own.size("head_dim", keys_.size("head_dim", d / heads));
    if (head_dim % 2 != 0 || head_dim > 65536)
      keys_.refuse("head_dim", "RoPE needs an even width, up to 65536, and the heads have ",
                   head_dim);

    const bool sliding = slides(layer);
    const double scale = family_->is_gemma4 ? 1
                         : family_->is_gemma
                             ? 1 / std::sqrt(keys_.positive("query_pre_attn_scalar"))
                             : keys_.positive("attention_multiplier", 0);
    return {.attention = {.n_embd = d,
                          .n_head = heads,
                          .n_key_head = key_heads,
                          .rope = read_rope(rope_parameters(sliding), head_dim),
                          .scale = scale,
                          .window = sliding ? keys_.size("sliding_window") : 0,
                          .input_bias = family_->input_bias || keys_.flag("attention_bias"),
                          .output_bias = keys_.flag("attention_bias"),
                          .norm_queries_and_keys = family_->head_norms,
                          .norm_values = family_->is_gemma4,
                          .keys_as_values = keys_.flag("attention_k_eq_v") && !sliding,
                          .eps = keys_.real("rms_norm_eps"),
                          .norm_offset = family_->norm_offset,
                          .dropout = keys_.real("attention_dropout", 0)},
            .norm_attention_output = family_->is_gemma,
            .attention_multiplier = keys_.real("residual_multiplier", 1),
            .scaled_output = family_->is_gemma4};
  }

  JsonFields whole_;
  JsonFields text_;
  const Family* family_;
  JsonFields keys_;
};

}  // namespace hyperexpert::detail
