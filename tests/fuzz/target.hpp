#pragma once

// A parser passes if, on any bytes, it reads or throws an hx::Error, and the sanitizers are silent.

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <vector>

#include "hyperexpert/core/shape.hpp"

namespace hx = hyperexpert;

/// Defined by each target.
void parse(const std::filesystem::path& path);

/// read(rows, out) into a float and an integer type, each of which may be refused.
template <class Read>
void read_each_way(const hx::Shape& shape, const Read& read) {
  if (shape.size() > 1 << 16) return;  // only an unread dtype can claim more than its file holds
  const auto attempt = [&](auto zero) {
    std::vector values(static_cast<std::size_t>(shape.size()), zero);
    try {
      read(shape.rows(), values.data());
    } catch (const hx::Error&) {  // NOLINT(bugprone-empty-catch)
    }
  };
  attempt(hx::bfloat16(0));
  attempt(std::int32_t{0});
}

// NOLINTNEXTLINE(readability-identifier-naming,misc-definitions-in-headers)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  const std::filesystem::path path = "input";  // scripts/fuzz runs it in a scratch folder
  std::filesystem::remove(path);
  std::ofstream(path, std::ios::binary).write(data, static_cast<std::streamsize>(size));
  try {
    parse(path);
  } catch (const hx::Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}
