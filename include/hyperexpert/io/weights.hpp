#pragma once

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/io/safetensors.hpp"
#include "hyperexpert/io/safetensors_writer.hpp"
#include "hyperexpert/io/state_dict.hpp"

namespace hyperexpert {
namespace detail {

/// Of weights and checkpoints. A release reads its own version and every earlier one.
inline constexpr std::string_view format_version = "1";

/// Starts the names of what a checkpoint holds beside the weights.
inline constexpr std::string_view training_prefix = "training/";

inline void require_known_version(const Safetensors& file) {
  const auto version = file.metadata().find("format_version");
  if (version == file.metadata().end() || version->second == format_version) return;
  fail(file.path(), ": it has format_version ", quote(version->second), ", but this release reads ",
       format_version, "; upgrade hyperexpert to open a file from a newer one");
}

/// The name without what torch.compile and DistributedDataParallel add to it. A `module.` that
/// belongs to one of the model's own names stays.
inline std::string unwrapped(std::string name, const std::set<std::string>& own = {}) {
  constexpr std::string_view compiled = "_orig_mod.";
  constexpr std::string_view parallel = "module.";
  while (!own.contains(name)) {
    if (const std::size_t at = name.find(compiled); at != std::string::npos) {
      name.erase(at, compiled.size());
    } else if (name.starts_with(parallel)) {
      name.erase(0, parallel.size());
    } else {
      break;
    }
  }
  return name;
}

inline void require_fit(const StoredTensor& source, const AnyTensor& target) {
  const Shape& shape = source.shape;
  if (shape != target.shape) {
    const bool is_transposed = shape.rank() == 2 && Shape{shape[1], shape[0]} == target.shape;
    source.file->refuse(source.label, " has shape ", shape, ", but the model's has ", target.shape,
                        is_transposed ? "; it is transposed, so save weight.T.contiguous()"
                                      : "; build the model with the sizes it was saved with");
  }
  source.require_readable(target.dtype);
  if (source.narrows_to(target.dtype)) source.for_each_piece(target.dtype, [](auto...) {});
}

/// A safetensors file's tensor, which is read in that type.
inline AnyTensor read_as(const StoredTensor& tensor, DType dtype) {
  StoredTensor flat = tensor;
  flat.shape = {tensor.shape.size(), 1};
  return {dtype, tensor.shape,
          [=](void* to, Index first, Index count) { flat.read_rows(dtype, first, count, to); }};
}

/// Of two tensors of one shape, in the second's type.
inline bool are_equal(const StoredTensor& first, const AnyTensor& second) {
  bool equal = true;
  first.for_each_piece(second.dtype, [&](const void* values, Index start, Index count) {
    if (!equal) return;
    const Index bytes = count * stored_type(second.dtype).bytes;
    const auto others = host_buffer(bytes);
    second.read(others.get(), start, count);
    equal = std::memcmp(values, others.get(), static_cast<std::size_t>(bytes)) == 0;
  });
  return equal;
}

inline bool are_equal(const StoredTensor& first, const StoredTensor& second, DType dtype) {
  return are_equal(first, read_as(second, dtype));
}

/// Each slot's tensor in the file, or null where it needs none. Whatever can be wrong with the file
/// is found here, before anything is overwritten.
inline std::vector<const StoredTensor*> match(const Safetensors& file,
                                              const std::vector<Slot>& slots, bool weights_only) {
  std::set<std::string> own;
  for (const Slot& slot : slots) own.insert(slot.names.begin(), slot.names.end());
  std::map<std::string, const StoredTensor*> found;
  std::vector<std::string> unexpected;
  std::string advice = "; check that the file was saved from this kind of model";
  for (const std::string& name : file.names()) {
    const StoredTensor& tensor = stored(file, name);
    const std::string plain = unwrapped(name, own);
    if (own.contains(plain)) {
      const auto [earlier, is_new] = found.emplace(plain, &tensor);
      require(is_new, file.path(), ": ", earlier->second->label, " and ", tensor.label,
              " are both the model's ", quote(plain), "; keep one of them");
    } else if (tensor.type.is_float() && !(weights_only && name.starts_with(training_prefix))) {
      unexpected.push_back(name);
      if (name.ends_with("input_scale"))
        advice = "; this expert normalises its input, so set .normalize = true in its options";
      if (name.find("chunk_") != std::string::npos)
        advice = "; this expert is chunked, so open it with hx::load_expert, or set its .chunk";
      if (name.find("gated_") != std::string::npos || name.find("top_k_") != std::string::npos)
        advice =
            "; this expert is gated, so open it with hx::load_expert, or set its .form and .top_k";
    }
  }

  std::vector<std::string> missing;
  std::vector<const StoredTensor*> sources;
  for (const auto& [names, target, is_fixed, role] : slots) {
    const StoredTensor*& source = sources.emplace_back();
    if (!target.write && !is_fixed) continue;
    for (const std::string& name : names) {
      const auto tensor = found.find(name);
      if (tensor == found.end()) continue;
      require_fit(*tensor->second, target);
      if (source != nullptr && !are_equal(*source, *tensor->second, target.dtype)) {
        source->file->refuse(
            source->label, " and ", tensor->second->label,
            " differ, but the model ties them into one parameter; keep one of them");
      }
      source = tensor->second;
    }
    if (is_fixed) {
      if (source != nullptr && !are_equal(*source, target)) {
        source->file->refuse(source->label,
                             " differs from the model's, which is held in 8 bits and cannot "
                             "change; load the model with hx::Weights::stored");
      }
      source = nullptr;
      continue;
    }
    if (source != nullptr) continue;
    missing.push_back(names.front());
    if (names.front().ends_with("input_scale"))
      advice = "; this expert does not normalise its input, so leave .normalize false";
  }
  require(missing.empty() && unexpected.empty(), file.path(), ": it does not fit the model",
          missing.empty() ? "" : "; missing: " + list_names(missing),
          unexpected.empty() ? "" : "; unexpected: " + list_names(unexpected), advice);
  return sources;
}

inline void fill(const Slot& slot, const StoredTensor* source) {
  if (source != nullptr) source->for_each_piece(slot.tensor.dtype, slot.tensor.write);
}

/// A block's tensors also fit a block of another form, which would compute something else.
inline void require_same_form(const Safetensors& file, const Metadata& own) {
  if (!own.contains("form") || !file.metadata().contains("form")) return;
  const Json saved = Json::parse(file.metadata().at("form"), nullptr, false);
  const Json wanted = Json::parse(own.at("form"), nullptr, false);
  for (auto field = wanted.begin(); wanted.is_object() && field != wanted.end(); ++field) {
    if (!saved.contains(field.key()) || saved[field.key()] == *field) continue;
    fail(file.path(), ": its block has ", field.key(), " = ", saved[field.key()], ", but this one ",
         *field, "; open it with hx::load_block");
  }
}

inline void load_weights(const Safetensors& file, const StateDict& state) {
  require_known_version(file);
  require_same_form(file, state.metadata);
  const auto sources = match(file, state.slots, true);
  for (std::size_t i = 0; i < sources.size(); ++i) fill(state.slots[i], sources[i]);
}

/// The `layer` of a file's metadata, which `capture` and `distill` write.
inline std::optional<Index> layer_named_by(const Safetensors& file) {
  const auto text = file.metadata().find("layer");
  if (text == file.metadata().end()) return std::nullopt;
  const Json number = Json::parse(text->second, nullptr, false);
  return number.is_number_unsigned() ? std::optional(number.get<Index>()) : std::nullopt;
}

inline void save_state(const std::filesystem::path& path, const StateDict& state, Metadata extra) {
  SafetensorsWriter writer;
  writer.metadata.emplace("format_version", format_version);
  writer.metadata.insert(state.metadata.begin(), state.metadata.end());
  writer.metadata.merge(extra);
  std::error_code error;
  const bool replaces = exists(path, error);
  for (const Slot& slot : state.slots) {
    const std::string& name = slot.names.front();
    const OutputTensor tensor = as_output(slot.tensor);
    writer.add(name, !replaces
                         ? tensor
                         : refusing(Refused::nan, tensor,
                                    concat(path.string(), ": ", quote(name),
                                           " holds NaN, so the earlier file was kept; to look "
                                           "at such weights, save them under a new name")));
  }
  writer.write(path);
}

}  // namespace detail

/// Writes the module's state dict as safetensors, atomically, in its own scalar type. The file's
/// metadata is the format's, then the module's, then `extra`; an earlier key wins. Weights that
/// hold NaN never replace a file.
template <class M>
void save(const std::filesystem::path& path, const M& module, const Metadata& extra = {}) {
  detail::save_state(path, detail::StateDict(module), extra);
}

/// Overwrites the module's weights from a safetensors file, an index.json or a checkpoint, in any
/// float dtype. Names and shapes must match; if they do not, the module stays as it was.
/// With a prefix, such as "model.layers.3.mlp", only the tensors under that name count.
template <class M>
void load(const std::filesystem::path& path, const M& module, std::string_view prefix = {}) {
  const Safetensors file = Safetensors(path).under(prefix);
  detail::load_weights(file, detail::StateDict(module));
  if constexpr (requires { module.made_for_layer; }) {
    auto& layer = module.made_for_layer;  // nvcc warns of a line that starts with `module`
    layer = detail::layer_named_by(file);
  }
}

}  // namespace hyperexpert
