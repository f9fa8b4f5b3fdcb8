#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "hyperexpert/backend/cpu/eigen_cpu.hpp"
#include "hyperexpert/io/json_fields.hpp"
#include "hyperexpert/io/npy.hpp"
#include "hyperexpert/io/safetensors.hpp"
#include "hyperexpert/models/decoder_options.hpp"

namespace hyperexpert {
namespace detail {

/// The only tensor of a file, or its `ids` or `input_ids`.
inline StoredTensor stored_ids(const std::filesystem::path& path) {
  const auto file = std::make_shared<InputFile>(path);
  if (file->text(0, 6) == npy_magic) return parse_npy(file, {});
  const Safetensors tensors(path);
  const std::vector<std::string> names = tensors.names();
  if (tensors.contains("attention_mask")) {
    const StoredTensor& mask = stored(tensors, "attention_mask");
    std::vector<std::int32_t> seen(static_cast<std::size_t>(mask.shape.size()));
    mask.read_rows(DType::int32, 0, mask.shape.rows(), seen.data());
    if (std::count(seen.begin(), seen.end(), 0) > 0)
      file->refuse("its attention_mask marks padding; join the texts into one run of ids instead");
  }
  if (tensors.contains("input_ids")) return stored(tensors, "input_ids");
  return stored(tensors, names.size() == 1 ? names.front() : "ids");
}

inline void require_in_vocabulary(const std::string& file, std::int32_t id, Index position,
                                  const DecoderOptions& model) {
  require(id >= 0 && id < model.vocab_size, file, ": the id ", id, " at position ", position,
          " is outside [0, ", model.vocab_size, "); make the ids with this model's tokenizer");
}

/// With a `start` of 0 or more, each window begins with that id, once.
template <class B>
Tensor<B, std::int32_t> read_windows(const StoredTensor& stored, Index window, Index start) {
  require(window > (start < 0 ? 0 : 1), "read_ids: window must be at least ", start < 0 ? 1 : 2,
          ", but is ", window);
  const Shape& shape = stored.shape;
  if (shape.size() == 0 || shape.rank() < 1 || shape.rank() > 2)
    stored.file->refuse("the ids have shape ", shape,
                        ", but must be [time] or [sequences, time], and not empty");
  const auto all = stored.read<EigenCpu, std::int32_t>();
  const Index time = shape.width() == 1 ? shape.size() : shape.width();  // a column is one text
  bool all_lack_start = start >= 0;
  for (Index text = 0; text < all.size(); text += time)
    all_lack_start = all_lack_start && all.data()[text] != start;
  const Index length = std::min(window, all_lack_start ? time + 1 : time);

  std::vector<std::int32_t> windows;
  for (const std::int32_t* text = all.data(); text != all.data() + all.size(); text += time) {
    for (Index at = 0; at < time;) {
      const bool lacks_start = start >= 0 && text[at] != start;
      const Index count = lacks_start ? length - 1 : length;
      if (count > time - at) break;
      if (lacks_start) windows.push_back(static_cast<std::int32_t>(start));
      windows.insert(windows.end(), text + at, text + at + count);
      at += count;
    }
  }
  return {{std::ssize(windows) / length, length}, windows};
}

}  // namespace detail

/// Token ids of any integer dtype, from .npy or safetensors, as [sequences, time]. The file holds
/// one text, as [time] or [time, 1], or several of one length. One that is longer than `window` is
/// cut into windows of that length, and what is left over is dropped.
template <class B>
Tensor<B, std::int32_t> read_ids(const std::filesystem::path& path, Index window = 512) {
  return detail::read_windows<B>(detail::stored_ids(path), window, -1);
}

/// The same for one model, given its `options()`. Every id must be in its vocabulary, no window is
/// longer than its context, and each begins with its start token if it needs one, as Gemma does.
template <class B>
Tensor<B, std::int32_t> read_ids(const std::filesystem::path& path, const DecoderOptions& model,
                                 Index window = 512) {
  const detail::StoredTensor stored = detail::stored_ids(path);
  stored.for_each_piece(DType::int32, [&](const void* values, Index first, Index count) {
    const auto* ids = static_cast<const std::int32_t*>(values);
    for (Index i = 0; i < count; ++i)
      detail::require_in_vocabulary(stored.file->name(), ids[i], first + i, model);
  });
  return detail::read_windows<B>(stored,
                                 model.context > 0 ? std::min(window, model.context) : window,
                                 model.needs_start ? model.start_id : -1);
}

/// Each id's spelling, for `own_text`, from the tokenizer.json in a model's folder. It is empty
/// where there is no such file, or its tokenizer is not of the BPE kind.
inline std::vector<std::string> read_vocabulary(const std::filesystem::path& folder) {
  if (!exists(folder / "tokenizer.json")) return {};
  const detail::InputFile file(folder / "tokenizer.json");
  file.refuse_lookalikes();
  const detail::Json all =
      read_json(file, "the tokenizer", 0, static_cast<std::uint64_t>(file.size()));
  if (!all.contains("model") || !all["model"].contains("vocab") ||
      !all["model"]["vocab"].is_object())
    return {};
  const detail::JsonFields ids(all["model"]["vocab"], file.name());
  std::vector<std::string> spellings(ids.json().size());
  for (const std::string& spelling : ids.keys()) {
    const auto id = static_cast<std::size_t>(ids.whole(spelling));
    if (id < spellings.size()) spellings[id] = spelling;
  }
  return spellings;
}

}  // namespace hyperexpert
