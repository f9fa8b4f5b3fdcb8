#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "hyperexpert/io/json_fields.hpp"
#include "hyperexpert/io/npy.hpp"
#include "hyperexpert/io/safetensors.hpp"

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

}  // namespace detail

/// Token ids of any integer dtype, from .npy or safetensors, as [sequences, time]. The file holds
/// one text [time], or several of one length. One that is longer than `window` is cut into windows
/// of that length, and what is left over is dropped.
template <class B>
Tensor<B, std::int32_t> read_ids(const std::filesystem::path& path, Index window = 512) {
  detail::require_positive("read_ids", "window", window);
  const detail::StoredTensor stored = detail::stored_ids(path);
  const Shape& shape = stored.shape;
  if (shape.size() == 0 || shape.rank() < 1 || shape.rank() > 2)
    stored.file->refuse("the ids have shape ", shape,
                        ", but must be [time] or [sequences, time], and not empty");
  auto all = stored.read<B, std::int32_t>().reshape({shape.rows(), shape.width()});
  if (shape.width() <= window) return all;

  const Index count = shape.width() / window;
  Tensor<B, std::int32_t> windows({shape.rows() * count, window});
  for (Index row = 0; row < shape.rows(); ++row) {
    const auto text = all.slice(row, row + 1).reshape({shape.width()}).slice(0, count * window);
    windows.slice(row * count, (row + 1) * count).assign(text.reshape({count, window}));
  }
  return windows;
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
