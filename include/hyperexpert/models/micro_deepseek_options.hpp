#pragma once

#include <charconv>
#include <string>

#include "hyperexpert/nn/moe.hpp"

namespace hyperexpert {

struct MicroDeepSeekOptions {
  Index vocab_size = 0;
  Index block_size = 0;
  Index n_layer = 2;
  Index n_head = 4;
  Index n_embd = 128;
  double dropout = 0.1;
  Index num_experts = 4;
  Index top_k = 2;
  bool detach_routing_weights = false;
  RoutingOptions routing{};
  ExpertsOptions experts{};
};

namespace detail {

/// f(name, field) for each option, under its name in a file's metadata.
template <class Options, class F>
void for_each_model_option(Options& options, const F& f) {
  f("vocab_size", options.vocab_size);
  f("block_size", options.block_size);
  f("n_layer", options.n_layer);
  f("n_head", options.n_head);
  f("n_embd", options.n_embd);
  f("dropout", options.dropout);
  f("num_experts", options.num_experts);
  f("top_k", options.top_k);
  f("detach_routing_weights", options.detach_routing_weights);
  f("routing.logit_loss", options.routing.logit_loss);
  f("routing.balance_loss", options.routing.balance_loss);
  f("routing.z_loss", options.routing.z_loss);
  f("routing.renormalize", options.routing.renormalize);
  f("routing.sigmoid_scores", options.routing.sigmoid_scores);
  f("routing.bias_rate", options.routing.bias_rate);
  f("experts.hidden_mult", options.experts.hidden_mult);
  f("experts.gated", options.experts.gated);
  f("experts.shared", options.experts.shared);
}

/// Each value is written as JSON would, in the fewest digits that read back exactly.
inline Metadata to_metadata(const MicroDeepSeekOptions& options) {
  Metadata metadata;
  for_each_model_option(options, [&]<class Value>(const char* name, Value value) {
    if constexpr (std::same_as<Value, bool>) {
      metadata[name] = value ? "true" : "false";
    } else {
      char text[32];
      metadata[name].assign(text, std::to_chars(text, text + sizeof text, value).ptr);
    }
  });
  // Only where it is set, so that other files and runs stay as they were.
  if (options.experts.hidden != 0)
    metadata["experts.hidden"] = std::to_string(options.experts.hidden);
  return metadata;
}

}  // namespace detail
}  // namespace hyperexpert
