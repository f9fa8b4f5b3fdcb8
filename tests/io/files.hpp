#pragma once

// Files built byte by byte, and small models to put in them.

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "hyperexpert/io.hpp"
#include "hyperexpert/micro_deepseek.hpp"
#include "support/check.hpp"

namespace files {

using B = hx::EigenCpu;
using Path = std::filesystem::path;
using Expert = hx::GemmaHyperExpert<B, float>;
using Model = hx::MicroDeepSeek<B, float>;

inline constexpr Expert::Options golden_expert{.d = 12, .c = 7, .r = 3, .b = 5};
inline constexpr Model::Options golden_model{
    .vocab_size = 19, .block_size = 10, .n_layer = 2, .n_head = 3, .n_embd = 12};

/// A test's own folder, whose name has a space and an accent.
struct Folder {
  Path folder;
  hx::Rng rng{1};

  Folder() {
    std::string name = (std::filesystem::temp_directory_path() / "hx données XXXXXX").string();
    BOOST_TEST_REQUIRE((mkdtemp(name.data()) != nullptr));
    folder = name;
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  }

  Path put(const std::string& bytes, const std::string& name = "file") const {
    std::ofstream(folder / name, std::ios::binary) << bytes;
    return folder / name;
  }

  auto file_count() const { return std::distance(std::filesystem::directory_iterator(folder), {}); }
};

inline std::string contents(const Path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

template <class T>
std::string bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline std::string safetensors(const std::string& header, const std::string& data = "") {
  return bytes<std::uint64_t>({header.size()}) + header + data;
}

/// An entry of a safetensors header.
inline std::string entry(const std::string& name, const std::string& dtype,
                         const std::string& shape, std::size_t start, std::size_t end) {
  return hx::detail::concat('"', name, R"(":{"dtype":")", dtype, R"(","shape":)", shape,
                            R"(,"data_offsets":[)", start, ',', end, "]}");
}

/// A safetensors file with one tensor, "x".
inline std::string single(const std::string& dtype, const std::string& shape,
                          const std::string& data) {
  return safetensors('{' + entry("x", dtype, shape, 0, data.size()) + '}', data);
}

/// The values under each name.
using Tensors = std::map<std::string, hx::Tensor<B, float>>;

inline Tensors read_all(const Path& path) {
  const hx::Safetensors file(path);
  Tensors tensors;
  for (const std::string& name : file.names()) tensors[name] = file.read<B, float>(name);
  return tensors;
}

inline Path write_all(const Path& path, const Tensors& tensors, const hx::Metadata& metadata = {}) {
  hx::SafetensorsWriter writer;
  writer.metadata = metadata;
  for (const auto& [name, tensor] : tensors) writer.add(name, tensor);
  writer.write(path);
  return path;
}

/// All of a module's parameters, end to end.
template <class M>
std::vector<double> weights(const M& module) {
  std::vector<double> all;
  hx::for_each_parameter(module, [&](std::string_view /*name*/, const auto& parameter) {
    for (const double value : support::values(parameter)) all.push_back(value);
  });
  return all;
}

/// A run with all that a checkpoint holds: dropout, and a layer that trains in odd steps alone.
template <class T>
struct Run {
  hx::Rng rng;
  hx::Linear<B, T> always{{6, 6}, rng};
  hx::Linear<B, T> sometimes{{6, 6}, rng};
  hx::Dropout<B, T> dropout{{.p = 0.3}, rng};
  hx::AdamW optimizer;

  explicit Run(std::uint64_t seed, bool lean = false)
      : rng(seed), optimizer(*this, {.lr = 1e-2, .lean = lean}) {}

  void visit(auto&& member) const {
    member("always", always);
    member("sometimes", sometimes);
    member("dropout", dropout);
  }

  void train(int first, int end) {
    hx::Tape<B, 4> tape;
    for (int step = first; step < end; ++step) {
      hx::Rng data(static_cast<std::uint64_t>(step));
      const auto x = hx::randn<B, T>({8, 6}, data);
      tape.clear();
      optimizer.zero_grad();
      const auto y = dropout(tape, always(tape, x));
      tape.backward(hx::rel_mse(tape, step % 2 == 1 ? sometimes(tape, y) : y, x));
      optimizer.step();
      optimizer.set_lr(0.9 * optimizer.lr());
    }
  }
};

}  // namespace files
