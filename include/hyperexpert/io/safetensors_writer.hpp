#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/io/json.hpp"
#include "hyperexpert/io/output_tensor.hpp"

namespace hyperexpert {

/// Collects tensor handles, of any back end and type, and writes them as one safetensors file.
class SafetensorsWriter {
 public:
  /// Text in UTF-8. PyTorch's loaders look for the format.
  Metadata metadata{{"format", "pt"}};

  /// Keeps the handle: the file gets the values that the tensor has at `write`.
  void add(const std::string& name, const detail::AnyTensor& tensor) {
    add(name, detail::as_output(tensor));
  }

  void add(const std::string& name, detail::OutputTensor tensor) {
    require(name != "__metadata__", "SafetensorsWriter: the name '__metadata__' is reserved");
    require(tensors_.emplace(name, std::move(tensor)).second,
            "SafetensorsWriter: two tensors are named ", detail::quote(name));
  }

  /// Replaces any file of this name only once the new one is complete and on disk.
  HX_COLD void write(const std::filesystem::path& path) const {
    detail::Json header{{"__metadata__", metadata}};
    std::vector<const detail::OutputTensor*> order;
    Index end = 0;
    // Wide types first, which aligns every tensor for readers that map the file.
    for (const Index bytes : {8, 4, 2, 1}) {
      for (const auto& [name, tensor] : tensors_) {
        const detail::StoredType& type = tensor.type;
        if (type.bytes != bytes) continue;
        const Index start = std::exchange(end, end + tensor.shape.size() * bytes);
        header[name] = {{"dtype", std::string(type.safetensors)},
                        {"shape", std::vector(tensor.shape.begin(), tensor.shape.end())},
                        {"data_offsets", std::vector{start, end}}};
        order.push_back(&tensor);
      }
    }
    const std::string text = padded_text(path, header);
    const std::uint64_t length = text.size();

    detail::AtomicFile file(path);
    file.append({reinterpret_cast<const char*>(&length), sizeof length});
    file.append(text);
    for (const detail::OutputTensor* tensor : order) detail::append_elements(file, *tensor);
    file.commit();
  }

 private:
  /// Refuses what could not be read back.
  HX_COLD static std::string padded_text(const std::filesystem::path& path,
                                         const detail::Json& header) {
    std::string text;
    try {
      text = header.dump();
    } catch (const detail::Json::type_error& error) {
      detail::fail(path.string(), ": names and metadata must be UTF-8: ", error.what());
    }
    text.resize((text.size() + 7) / 8 * 8, ' ');
    require(std::ssize(text) <= detail::max_header_bytes && header.size() <= detail::max_json_keys,
            path.string(), ": the header would have ", text.size(), " bytes and ", header.size(),
            " entries, but the limits are ", detail::max_header_bytes, " and ",
            detail::max_json_keys);
    return text;
  }

  std::map<std::string, detail::OutputTensor> tensors_;
};

}  // namespace hyperexpert
