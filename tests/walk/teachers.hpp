#pragma once

// Two tiny teachers of width 16, and a text for them.

#include <map>
#include <string>
#include <vector>

#include "hyperexpert/walk.hpp"
#include "io/files.hpp"

namespace teachers {

using Cpu = hx::EigenCpu;
using files::Path;

struct Tiny : files::Folder {
  /// Gemma 4 with experts, in two layers, the first of which is narrowed.
  Path routed = support::data_file("fixtures/folder_0.1");
  Path dense = folder / "dense";  // Llama, in three layers
  hx::HostIds ids{{20, 16}};

  Tiny() {
    for (std::int32_t& id : ids.mutable_span()) id = static_cast<std::int32_t>(rng.below(40));
    create_directory(dense);
    put(R"({"model_type": "llama", "vocab_size": 40, "hidden_size": 16, "intermediate_size": 48,
            "num_hidden_layers": 3, "num_attention_heads": 2, "tie_word_embeddings": true})",
        "dense/config.json");
    hx::SafetensorsWriter weights;
    const auto add = [&](const std::string& name, const hx::Shape& shape) {
      weights.add("model." + name + ".weight", shape.rank() == 1
                                                   ? hx::full<Cpu, float>(shape, 1)
                                                   : hx::randn<Cpu, float>(shape, rng, 0.15));
    };
    add("embed_tokens", {40, 16});
    add("norm", {16});
    for (const std::string layer : {"layers.0.", "layers.1.", "layers.2."}) {
      for (const char* name : {"input", "post_attention"}) add(layer + name + "_layernorm", {16});
      for (const char* name : {"q", "k", "v", "o"})
        add(layer + "self_attn." + name + "_proj", {16, 16});
      for (const char* name : {"gate", "up"}) add(layer + "mlp." + name + "_proj", {48, 16});
      add(layer + "mlp.down_proj", {16, 48});
    }
    weights.write(dense / "model.safetensors");
  }
};

/// Hidden files too.
inline std::map<std::string, std::string> contents(const Path& folder) {
  std::map<std::string, std::string> all;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    all[entry.path().filename().string()] = entry.is_directory() ? "" : files::contents(entry);
  return all;
}

}  // namespace teachers
