#pragma once

// Parameters that have several names. A folder holds a copy under each name, which any program can
// read, and its metadata lists the names that are one parameter.

#include <map>
#include <string>
#include <utility>

#include "hyperexpert/io/json.hpp"
#include "hyperexpert/io/state_dict.hpp"
#include "hyperexpert/models/decoder.hpp"
#include "hyperexpert/nn/gemma_hyper_expert.hpp"

namespace hyperexpert::detail {

inline constexpr const char* shared_weights_key = "hyperexpert_shared";

/// As {later name: first name}. A tied head is the config's to describe.
HX_COLD void note_shared_weights(const StateDict& state, Metadata& metadata) {
  Json shared = Json::object();
  for (const Slot& slot : state.slots) {
    for (std::size_t i = 1; i < slot.names.size(); ++i) shared[slot.names[i]] = slot.names.front();
  }
  if (shared.value("lm_head.weight", "") == "model.embed_tokens.weight")
    shared.erase("lm_head.weight");
  if (!shared.empty()) metadata[shared_weights_key] = shared.dump();
}

/// Makes them one again, unless another program has since changed one of the copies.
template <class B, class T>
void share_weights(Decoder<B, T>& model, const Metadata& metadata) {
  if (!metadata.contains(shared_weights_key)) return;
  const Json shared = Json::parse(metadata.at(shared_weights_key), nullptr, false);
  std::map<std::string, Parameter<B, T>> met;
  const auto share = [&]<class Leaf>(const Path& path, const Leaf& leaf) {
    if constexpr (std::same_as<Leaf, Parameter<B, T>>) {
      const std::string name = path.str();
      met.emplace(name, leaf);
      if (!shared.contains(name) || !shared[name].is_string()) return;
      const auto first = met.find(shared[name].template get<std::string>());
      if (first == met.end() || first->second.shape() != leaf.shape()) return;
      if (first->second.to_vector() == leaf.to_vector())
        const_cast<Leaf&>(leaf) = first->second;  // `visit` is const, but the model is not
    }
  };
  for_each_leaf(std::as_const(model), share);
  // A model visits its own handles to an expert's parameters, and not the expert's.
  for (Index number = 0; const DecoderLayer<B, T>& layer : model.layers) {
    const std::string name = concat("model.layers.", number++, ".block");
    if (const auto* expert = layer.template block<GemmaHyperExpert<B, T>>())
      for_each_leaf(*expert, share, {nullptr, name});
  }
}

}  // namespace hyperexpert::detail
