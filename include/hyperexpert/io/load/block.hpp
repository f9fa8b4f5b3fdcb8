#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "hyperexpert/io/json_fields.hpp"
#include "hyperexpert/io/load/int8.hpp"
#include "hyperexpert/nn/hyper_block.hpp"

namespace hyperexpert {
namespace detail {

/// The inverse of form_text.
HX_COLD BlockForm read_form(const JsonFields& fields) {
  BlockForm form;
  std::set<std::string> known;
  for_each_form_field(
      form,
      [&]<class Value>(const char* name, Value& value) {
        known.insert(name);
        if constexpr (std::same_as<Value, bool>) {
          value = fields.flag(name, value);
        } else if constexpr (std::same_as<Value, Index>) {
          value = fields.whole(name, value);
        } else {
          value = fields.real(name, value);
        }
      },
      [&]<class Value>(const char* name, Value& value, const auto& names) {
        known.insert(name);
        if (!fields.has(name)) return;
        const auto* found = std::find(names.begin(), names.end(), fields.text(name));
        if (found == names.end())
          fields.refuse(name, "it must be one of ", list_names({names.begin(), names.end()}));
        value = static_cast<Value>(found - names.begin());
      });
  for (const std::string& key : fields.keys()) {
    if (!known.contains(key))
      fields.refuse(key, "this release knows no such field; upgrade hyperexpert");
  }
  return form;
}

using StoredTensors = std::map<std::string, StoredTensor>;

/// What a layer is built on before its matrix is rounded. Nothing may read it.
template <class B, class T>
Tensor<B, T> shape_alone(const Shape& shape) {
  static T none;
  return Tensor<B, T>::view(shape, {&none, static_cast<std::size_t>(shape.size())});
}

template <class B, class T>
HyperBlock<B, T> block_from(const StoredTensors& sources, const BlockForm& form, Weights weights) {
  NamedTensors<B, T> tensors;
  for (const auto& [name, source] : sources) {
    tensors[name] = is_rounded(weights, name, source.shape) ? shape_alone<B, T>(source.shape)
                                                            : source.template read<B, T>();
  }
  HyperBlock<B, T> block(form, std::move(tensors));
  round_matrices<B, T>(block, weights, [&](const std::string& name) { return sources.at(name); });
  return block;
}

/// Of all the file's tensors but a checkpoint's training state.
template <class B, class T>
HyperBlock<B, T> read_block(const Safetensors& file, const BlockForm& form,
                            Weights weights = Weights::stored) {
  require_known_version(file);
  StoredTensors sources;
  for (const std::string& name : file.names()) {
    if (!name.starts_with(training_prefix)) sources.emplace(unwrapped(name), stored(file, name));
  }
  try {
    return block_from<B, T>(sources, form, weights);
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with(file.path())) throw;
    fail(file.path(), ": ", error.what());
  }
}

/// From a file that holds this block alone.
template <class B, class T>
HyperBlock<B, T> read_own_block(const Safetensors& file, const BlockForm& form) {
  HyperBlock<B, T> block = read_block<B, T>(file, form);
  block.made_for_layer = layer_named_by(file);
  return block;
}

}  // namespace detail

/// The HyperBlock that `save` wrote, with its form and its widths.
template <class B, class T>
HyperBlock<B, T> load_block(const std::filesystem::path& path) {
  const Safetensors file(path);
  const auto text = file.metadata().find("form");
  require(text != file.metadata().end() && text->second.starts_with('{'), file.path(),
          ": its metadata has no form of a block. If it is a HyperBlock that release 0.1 or "
          "another program "
          "saved, give its teacher's: hx::load_block<B, T>(path, teacher.form)");
  const auto form = detail::Json::parse(text->second, nullptr, false);
  return detail::read_own_block<B, T>(file, detail::read_form({form, file.path() + ": its form"}));
}

/// The same for a file that may not describe itself. One that does must have this form.
template <class B, class T>
HyperBlock<B, T> load_block(const std::filesystem::path& path, const BlockForm& form) {
  const Safetensors file(path);
  detail::require_same_form(file, {{"form", detail::form_text(form)}});
  return detail::read_own_block<B, T>(file, form);
}

}  // namespace hyperexpert
