#pragma once

// The families of Hugging Face models that a Decoder can hold, as data.

#include <array>
#include <string_view>

namespace hyperexpert::detail {

/// How a file names an MoE block's tensors, within its layer. A # is an expert's number. With none,
/// the experts are stacked, and each one's gate and up lie one after the other in `gate`.
struct ExpertNames {
  std::string_view router;
  std::string_view gate;
  std::string_view up;
  std::string_view down;
};

inline constexpr ExpertNames qwen_experts{"mlp.gate.weight", "mlp.experts.#.gate_proj.weight",
                                          "mlp.experts.#.up_proj.weight",
                                          "mlp.experts.#.down_proj.weight"};
inline constexpr ExpertNames mixtral_experts{
    "block_sparse_moe.gate.weight", "block_sparse_moe.experts.#.w1.weight",
    "block_sparse_moe.experts.#.w3.weight", "block_sparse_moe.experts.#.w2.weight"};
inline constexpr ExpertNames granite_experts{"block_sparse_moe.router.layer.weight",
                                             "block_sparse_moe.input_linear.weight", "",
                                             "block_sparse_moe.output_linear.weight"};
inline constexpr ExpertNames gemma_experts{"router.proj.weight", "experts.gate_up_proj", "",
                                           "experts.down_proj"};

/// Those of the hub's checkpoints, and then those that transformers 5 has in memory.
inline constexpr std::array known_expert_names{
    qwen_experts,
    mixtral_experts,
    granite_experts,
    gemma_experts,
    ExpertNames{"mlp.gate.weight", "mlp.experts.gate_up_proj", "", "mlp.experts.down_proj"},
    ExpertNames{"block_sparse_moe.router.weight", "block_sparse_moe.experts.gate_up_proj", "",
                "block_sparse_moe.experts.down_proj"}};

struct Family {
  std::string_view model_type;
  /// The config's keys that it reads beside `common_keys`, with transformers' defaults.
  std::string_view keys;
  ExpertNames experts{};
  std::string_view block_home = "mlp";  // the module that a replaced block is stored under
  bool input_bias = false;              // of q, k and v, whatever the config says
  bool head_norms = false;              // of q and k
  bool is_gemma = false;                // norms after each half too, and embeddings times √d
  double norm_offset = 0;
  /// Normed values, unscaled scores, a layer_scalar, a last layer with no window, and experts
  /// beside the dense MLP.
  bool is_gemma4 = false;
};

inline constexpr std::string_view common_keys = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": null, "head_dim": null, "hidden_act": "silu",
  "rms_norm_eps": 1e-6, "max_position_embeddings": 2048, "tie_word_embeddings": false,
  "pad_token_id": null, "bos_token_id": 1, "eos_token_id": null, "attention_dropout": 0,
  "partial_rotary_factor": null, "rope_theta": 1e4, "rope_scaling": null, "rope_parameters": null,
  "original_max_position_embeddings": null})";

inline constexpr std::string_view mistral_keys = R"({
  "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
  "sliding_window": 4096, "layer_types": null})";

inline constexpr std::array families{
    Family{.model_type = "llama", .keys = R"({"attention_bias": false, "mlp_bias": false})"},
    Family{.model_type = "mistral", .keys = mistral_keys},
    Family{.model_type = "ministral", .keys = mistral_keys},  // what one with layer_types becomes
    Family{.model_type = "mixtral",
           .keys = R"({
      "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
      "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null, "num_experts": 8,
      "num_experts_per_tok": 2, "router_jitter_noise": 0})",
           .experts = mixtral_experts},
    Family{.model_type = "qwen2",
           .keys = R"({
      "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
      "max_position_embeddings": 32768, "bos_token_id": null, "use_sliding_window": false,
      "sliding_window": 4096, "max_window_layers": 28, "layer_types": null})",
           .input_bias = true},
    Family{.model_type = "qwen3",
           .keys = R"({
      "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
      "max_position_embeddings": 32768, "bos_token_id": null, "attention_bias": false,
      "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
      "layer_types": null})",
           .head_norms = true},
    Family{.model_type = "qwen3_moe",
           .keys = R"({
      "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
      "num_key_value_heads": 4, "max_position_embeddings": 32768, "bos_token_id": null,
      "attention_bias": false, "use_sliding_window": false, "sliding_window": 4096,
      "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
      "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": null})",
           .experts = qwen_experts,
           .head_norms = true},
    Family{.model_type = "granite", .keys = R"({
      "attention_bias": false, "mlp_bias": false, "embedding_multiplier": 1, "logits_scaling": 1,
      "residual_multiplier": 1, "attention_multiplier": 1})"},
    Family{.model_type = "granitemoe",
           .keys = R"({
      "attention_bias": false, "embedding_multiplier": 1, "logits_scaling": 1,
      "residual_multiplier": 1, "attention_multiplier": 1, "num_experts": 8,
      "num_experts_per_tok": 2})",
           .experts = granite_experts,
           .block_home = "block_sparse_moe"},
    Family{.model_type = "gemma3_text",
           .keys = R"({
      "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
      "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
      "tie_word_embeddings": true, "pad_token_id": 0, "bos_token_id": 2, "attention_bias": false,
      "rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256,
      "sliding_window": 4096, "sliding_window_pattern": 6, "layer_types": null,
      "final_logit_softcapping": null})",
           .block_home = "post_feedforward_layernorm",
           .head_norms = true,
           .is_gemma = true,
           .norm_offset = 1},
    Family{.model_type = "gemma4_text",
           .keys = R"({
      "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
      "num_global_key_value_heads": null, "per_layer_config": null, "attention_k_eq_v": false,
      "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
      "tie_word_embeddings": true, "pad_token_id": 0, "bos_token_id": 2, "attention_bias": false,
      "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}},
      "sliding_window": 512, "layer_types": null,
      "final_logit_softcapping": null, "hidden_size_per_layer_input": 256, "enable_moe_block": false,
      "num_experts": null, "top_k_experts": null, "moe_intermediate_size": null})",
           .experts = gemma_experts,
           .block_home = "post_feedforward_layernorm",
           .head_norms = true,
           .is_gemma = true,
           .is_gemma4 = true}};

/// Multimodal models that, on text alone, compute just what their `text_config` describes.
inline constexpr std::array<std::string_view, 5> wrapper_types{"gemma3", "gemma4", "llava",
                                                               "llava_next", "mistral3"};

/// A key that changes the numbers in a way that a Decoder lacks, and the values at which it does
/// not.
struct Unsupported {
  const char* key;
  const char* harmless;  // a JSON list; null is always harmless
  const char* what;
};

inline constexpr std::array unsupported_keys{
    Unsupported{"quantization_config", "[]", "quantized weights"},
    Unsupported{"quantization", "[]", "quantized weights"},
    Unsupported{"compression_config", "[]", "compressed weights"},
    Unsupported{"attn_logit_softcapping", "[]", "a cap on attention's scores"},
    Unsupported{"clip_qkv", "[]", "clipped queries, keys and values"},
    Unsupported{"use_bidirectional_attention", R"([false, "vision"])", "attention to later tokens"},
    Unsupported{"is_causal", "[true]", "attention to later tokens"},
    Unsupported{"rope_interleaved", "[false]", "RoPE on neighbouring channels"},
    Unsupported{"hidden_size_per_layer_input", "[0]", "an embedding for each layer"},
    Unsupported{"num_kv_shared_layers", "[0]", "keys that layers share"}};

}  // namespace hyperexpert::detail
