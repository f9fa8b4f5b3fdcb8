#include "hyperexpert/io/safetensors.hpp"

#include "target.hpp"

void parse(const std::filesystem::path& path) {
  const hx::Safetensors file(path);
  for (const std::string& name : file.names()) {
    read_each_way(file.shape(name),
                  [&](hx::Index rows, auto* out) { file.read_rows(name, 0, rows, out); });
  }
}
