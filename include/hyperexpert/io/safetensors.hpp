#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/io/json.hpp"
#include "hyperexpert/io/stored_tensor.hpp"

namespace hyperexpert {
namespace detail {

/// "'a', 'b' and 40 more"
inline std::string list_names(const std::vector<std::string>& names) {
  constexpr std::size_t most = 8;
  std::string list = names.empty() ? "nothing" : "";
  for (std::size_t i = 0; i < std::min(names.size(), most); ++i)
    list += (i > 0 ? ", " : "") + quote(names[i]);
  return names.size() > most ? concat(list, " and ", names.size() - most, " more") : list;
}

struct SafetensorsContents {
  std::map<std::string, StoredTensor, std::less<>> tensors;
  Metadata metadata;
};

inline std::vector<Index> header_sizes(const StoredTensor& tensor, const Json& entry,
                                       const char* field) {
  const auto list = entry.find(field);
  const auto is_size = [](const Json& size) {
    return size.is_number_unsigned() && size.get<std::uint64_t>() < std::uint64_t{1} << 62;
  };
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size))
    tensor.file->refuse(tensor.label, ": its ", field, " must be a list of sizes from 0 to 2^62");
  return list->get<std::vector<Index>>();
}

/// Fills in the tensor from its entry in the header, and returns the bytes it takes.
inline Index parse_entry(StoredTensor& tensor, const Json& entry, Index data_start) {
  const InputFile& file = *tensor.file;
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) file.refuse(tensor.label, " has no dtype");
  tensor.type_name = dtype->get<std::string>();
  tensor.type = find_stored_type(&StoredType::safetensors, tensor.type_name);
  tensor.shape = stored_shape(file, tensor.label, header_sizes(tensor, entry, "shape"));
  const std::vector<Index> range = header_sizes(tensor, entry, "data_offsets");
  if (range.size() != 2 || range[0] > range[1])
    file.refuse(tensor.label, ": its data_offsets must be a start and an end");
  tensor.offset = data_start + range[0];
  const Index bytes = range[1] - range[0];
  const Index needed = tensor.shape.size() * tensor.type.bytes;
  if (tensor.type.kind != Stored::other && bytes != needed) {
    file.refuse(tensor.label, " has ", bytes, " bytes, but ", tensor.type_name, " of shape ",
                tensor.shape, " needs ", needed);
  }
  return bytes;
}

inline Metadata parse_metadata(const InputFile& file, const Json& entry) {
  if (entry.is_null()) return {};
  const auto is_string = [](const Json& value) { return value.is_string(); };
  if (!entry.is_object() || !std::all_of(entry.begin(), entry.end(), is_string))
    file.refuse("its __metadata__ must map strings to strings");
  return entry.get<Metadata>();
}

/// A 64-bit length, a JSON header of that length, and the data, which the tensors cover exactly.
inline SafetensorsContents parse_safetensors(const std::shared_ptr<const InputFile>& file) {
  constexpr Index prefix = sizeof(std::uint64_t);
  const std::string head = file->text(0, prefix + 1);
  std::uint64_t length = 0;
  std::memcpy(&length, head.data(), std::min(head.size(), sizeof length));
  const bool opens_json = head.find_first_of("{ \t\r\n", prefix) != std::string::npos;
  if (!opens_json || length > max_header_bytes) {
    file->refuse_lookalikes();
    if (head.starts_with("\x93NUMPY")) file->refuse("this is a .npy file; open it with hx::Npy");
    file->require_size(prefix + 2);
    const auto is_text = [](char letter) { return letter >= '\t' && letter <= '~'; };
    if (!opens_json || std::all_of(head.begin(), head.end(), is_text)) {
      file->refuse("this is not a safetensors file, nor an index in plain JSON: it starts with ",
                   quote(head));
    }
  }
  const Json header = read_json(*file, "the header", prefix, length);

  SafetensorsContents contents;
  Index end = prefix + static_cast<Index>(length);
  std::vector<std::tuple<Index, Index, const StoredTensor*>> ranges;
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    if (entry.key() == "__metadata__") {
      contents.metadata = parse_metadata(*file, *entry);
      continue;
    }
    StoredTensor& tensor = contents.tensors[entry.key()];
    tensor.file = file;
    tensor.label = "tensor " + quote(entry.key());
    const Index bytes = parse_entry(tensor, *entry, end);
    ranges.emplace_back(tensor.offset, bytes, &tensor);
  }
  std::sort(ranges.begin(), ranges.end());
  for (const auto& [offset, bytes, tensor] : ranges) {
    if (offset < end) file->refuse(tensor->label, " overlaps another: the file is damaged");
    if (offset > end)
      file->refuse("there is a hole before ", tensor->label, ": the file is damaged");
    end += bytes;
  }
  file->require_size(end);
  if (file->size() > end)
    file->refuse(file->size() - end, " trailing bytes follow the last tensor: the file is damaged");
  return contents;
}

/// Text that opens a JSON object. The length that starts a safetensors file has zero bytes in it.
inline bool is_index(const InputFile& file) {
  const std::string head = file.text(0, 64);
  const std::size_t start = head.find_first_not_of("\xef\xbb\xbf \t\r\n");
  return head.size() > 8 && head.find('\0') >= 8 && start != std::string::npos &&
         head[start] == '{';
}

/// {"weight_map": {tensor: shard}}, with the shards beside it.
inline SafetensorsContents parse_index(const InputFile& file) {
  const Json index = read_json(file, "the index", 0, static_cast<std::uint64_t>(file.size()));
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object())
    file.refuse("this is JSON with no weight_map; name the safetensors file or its index.json");
  const auto folder = std::filesystem::path(file.name()).parent_path();
  std::map<std::filesystem::path, SafetensorsContents> shards;
  SafetensorsContents contents;
  for (auto entry = map->begin(); entry != map->end(); ++entry) {
    const std::string name = entry->is_string() ? entry->get<std::string>() : "";
    const auto shard = std::filesystem::path(name).lexically_normal();
    if (name.empty() || name.find('\0') != std::string::npos || shard.is_absolute() ||
        *shard.begin() == "..")
      file.refuse("the shard of ", quote(entry.key()), " must be a file in the index's folder");
    auto [opened, is_new] = shards.try_emplace(shard);
    SafetensorsContents& part = opened->second;
    if (is_new) part = parse_safetensors(std::make_shared<InputFile>(folder / shard));
    const auto tensor = part.tensors.find(entry.key());
    if (tensor == part.tensors.end()) {
      file.refuse("it puts ", quote(entry.key()), " in ", quote(name),
                  ", which has no such tensor; the shards and the index are from different saves");
    }
    contents.tensors.insert(*tensor);
    contents.metadata.merge(part.metadata);
  }
  return contents;
}

}  // namespace detail

/// A safetensors file, or all the shards that an index.json lists. It checks the header at once,
/// holds the files open, and reads data on demand, from several threads if need be.
class Safetensors {
 public:
  explicit Safetensors(const std::filesystem::path& path) : path_(path.string()) {
    const auto file = std::make_shared<detail::InputFile>(path);
    contents_ =
        detail::is_index(*file) ? detail::parse_index(*file) : detail::parse_safetensors(file);
  }

  const std::string& path() const { return path_; }
  const Metadata& metadata() const { return contents_.metadata; }
  bool contains(std::string_view name) const { return contents_.tensors.contains(name); }

  /// In alphabetical order.
  std::vector<std::string> names() const {
    std::vector<std::string> all;
    all.reserve(contents_.tensors.size());
    for (const auto& entry : contents_.tensors) all.push_back(entry.first);
    return all;
  }

  /// The part of the file under a module's name, such as "model.layers.3.mlp", without that name.
  Safetensors under(std::string_view prefix) const {
    if (prefix.empty()) return *this;
    const std::string start = std::string(prefix) + (prefix.ends_with('.') ? "" : ".");
    Safetensors part(detail::concat(path_, " under ", detail::quote(prefix)), metadata());
    for (const auto& [name, tensor] : contents_.tensors) {
      if (name.starts_with(start)) part.contents_.tensors[name.substr(start.size())] = tensor;
    }
    if (!part.contents_.tensors.empty()) return part;
    detail::fail(path_, ": no tensor's name starts with ", detail::quote(start),
                 "; the file holds ", detail::list_names(names()));
  }

  const Shape& shape(std::string_view name) const { return stored(*this, name).shape; }

  /// As the file spells it: "F32", "BF16", "I64" and so on.
  const std::string& dtype(std::string_view name) const { return stored(*this, name).type_name; }

  /// A float T reads any float dtype, and an integer T any integer dtype whose values fit.
  template <class B, class T>
  Tensor<B, T> read(std::string_view name) const {
    return stored(*this, name).template read<B, T>();
  }

  /// `count` rows of the tensor seen as [rows, width], into memory on the host.
  template <Element T>
  void read_rows(std::string_view name, Index first_row, Index count, T* out) const {
    stored(*this, name).read_rows(dtype_of<T>, first_row, count, out);
  }

  /// For the library's own loaders.
  friend const detail::StoredTensor& stored(const Safetensors& file, std::string_view name) {
    const auto found = file.contents_.tensors.find(name);
    if (found != file.contents_.tensors.end()) return found->second;
    detail::fail(file.path_, ": the tensor ", detail::quote(name), " is missing; the file holds ",
                 detail::list_names(file.names()));
  }

 private:
  Safetensors(std::string path, Metadata metadata)
      : path_(std::move(path)), contents_{{}, std::move(metadata)} {}

  std::string path_;
  detail::SafetensorsContents contents_;
};

}  // namespace hyperexpert
