#pragma once

#include <filesystem>
#include <string>

#include "hyperexpert/io/load/expert.hpp"
#include "hyperexpert/models/micro_deepseek.hpp"

namespace hyperexpert {
namespace detail {

/// From the metadata, because no tensor's shape tells n_head or top_k.
inline MicroDeepSeekOptions model_options(const Safetensors& file) {
  require_known_version(file);
  MicroDeepSeekOptions options;
  const auto read = [&]<class Value>(const char* name, Value& value) {
    const auto entry = file.metadata().find(name);
    require(entry != file.metadata().end(), file.path(), ": its metadata has no ", name,
            ", so hx::save did not write it from a MicroDeepSeek; construct the model with its "
            "options, and call hx::load");
    const Json parsed = Json::parse(entry->second, nullptr, false);
    const bool fits = std::same_as<Value, bool>    ? parsed.is_boolean()
                      : std::same_as<Value, Index> ? parsed.is_number_integer()
                                                   : parsed.is_number();
    require(fits, file.path(), ": its metadata gives ", name, " as ", quote(entry->second));
    value = parsed.get<Value>();
  };
  for_each_model_option(options, read);
  if (file.metadata().contains("experts.hidden")) read("experts.hidden", options.experts.hidden);
  return options;
}

}  // namespace detail

/// The MicroDeepSeek that `save` wrote, with its options and whatever was spliced into it.
template <class B, class T>
MicroDeepSeek<B, T> load_model(const std::filesystem::path& path) {
  const Safetensors file(path);
  Rng rng;
  MicroDeepSeek<B, T> model(detail::model_options(file), rng);
  // Files from before this key can only be taken at their word.
  const auto entry = file.metadata().find("has_feed_forward");
  const std::string kept = entry != file.metadata().end() ? entry->second : "";
  for (std::size_t layer = 0; layer < model.blocks.size(); ++layer) {
    const std::string block = "blocks." + std::to_string(layer) + ".";
    if (file.contains(block + "expert.enc.weight")) {
      model.blocks[layer].splice({detail::expert_options(file.under(block + "expert")), rng});
    } else if (layer < kept.size() ? kept[layer] == '0' : !file.contains(block + "ln2.weight")) {
      model.blocks[layer].remove_feed_forward();
    }
  }
  detail::load_weights(file, detail::StateDict(model));
  return model;
}

}  // namespace hyperexpert
