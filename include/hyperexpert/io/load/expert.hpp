#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <sstream>
#include <string>

#include "hyperexpert/io/weights.hpp"
#include "hyperexpert/nn/gemma_hyper_expert.hpp"

namespace hyperexpert {
namespace detail {

/// The inverse of chunk_key.
inline void read_chunk_key(const Safetensors& file, const std::string& key,
                           GemmaHyperExpertOptions& options) {
  std::string spaced = key;
  std::replace(spaced.begin(), spaced.end(), '_', ' ');
  std::istringstream words(spaced);
  words.imbue(std::locale::classic());
  std::string word;
  words >> word >> options.chunk >> word;
  for (std::int32_t id = 0; words >> id;) options.boundaries.push_back(id);
  require(options.chunk > 1 && chunk_key(options) == key, file.path(), ": the tensor ", quote(key),
          " must be the only chunk mark, with a name like chunk_16 or chunk_16_after_8_13");
}

/// From the tensors, because a plain state dict has no metadata. It counts elements and leaves
/// shapes to `load`, which can then say that a weight is transposed.
inline GemmaHyperExpertOptions expert_options(const Safetensors& file) {
  require_known_version(file);
  std::map<std::string, Index> sizes;
  for (const std::string& name : file.names()) {
    if (stored(file, name).type.is_float()) sizes[unwrapped(name)] = file.shape(name).size();
  }
  const auto size = [&](const std::string& name) {
    if (file.contains(name)) stored(file, name).require_readable(DType::fp32);
    require(sizes[name] > 0, file.path(), ": this is not a GemmaHyperExpert: ", quote(name),
            " is missing or empty; the file holds ", list_names(file.names()));
    return sizes[name];
  };
  const auto quotient = [&](const std::string& name, Index divisor) {
    require(size(name) % divisor == 0, file.path(), ": the tensor ", quote(name), " has ",
            size(name), " elements, but the other tensors need a multiple of ", divisor);
    return size(name) / divisor;
  };
  const Index d = size("b_proj.bias");
  const Index c = quotient("enc.weight", d);
  const GeneratorForm form =
      sizes.contains("gated_u.weight") ? GeneratorForm::gated : GeneratorForm::reference;
  const bool has_no_base = sizes.contains("b_fc.weight") && sizes["b_fc.weight"] == 0;
  GemmaHyperExpertOptions options{.d = d,
                                  .c = c,
                                  .r = quotient(concat(name_of_g_u(form), ".weight"), d * c),
                                  .b = has_no_base ? 0 : quotient("b_fc.weight", d),
                                  .normalize = sizes.contains("input_scale"),
                                  .form = form};
  for (const auto& entry : sizes) {
    if (entry.first.starts_with("chunk_")) read_chunk_key(file, entry.first, options);
    if (entry.first.starts_with(top_k_prefix)) options.top_k = top_k_in(entry.first);
  }
  check_top_k(concat(file.path()).c_str(), form, c, options.top_k);
  return options;
}

}  // namespace detail

/// The expert in a file, or under a name in it, with the sizes and options that it was saved with.
template <class B, class T>
GemmaHyperExpert<B, T> load_expert(const std::filesystem::path& path,
                                   std::string_view prefix = {}) {
  const Safetensors file = Safetensors(path).under(prefix);
  GemmaHyperExpert<B, T> expert(detail::expert_options(file), detail::FirstWeights{});
  detail::load_weights(file, detail::StateDict(expert));
  expert.made_for_layer = detail::layer_named_by(file);
  return expert;
}

}  // namespace hyperexpert
