#include "hyperexpert/io/npy.hpp"

#include "target.hpp"

void parse(const std::filesystem::path& path) {
  const hx::Npy file(path);
  read_each_way(file.shape(), [&](hx::Index rows, auto* out) { file.read_rows(0, rows, out); });
}
