#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "hyperexpert/core/error.hpp"

namespace hyperexpert::detail {

/// What recomputed layers drew or read in their first runs, for their second.
struct Journal {
  enum class Mode : std::uint8_t { off, writing, reading };

  std::vector<std::byte> entries;
  std::size_t cursor = 0;  // while reading
  Mode mode = Mode::off;

  std::size_t place() const { return mode == Mode::reading ? cursor : entries.size(); }

  HX_OUTLINE void pass(std::span<std::byte> values) {
    if (mode == Mode::writing) entries.insert(entries.end(), values.begin(), values.end());
    if (mode != Mode::reading || values.empty()) return;
    require(cursor + values.size() <= entries.size(),
            "recompute: a layer draws more in its second run than in its first");
    std::memcpy(values.data(), entries.data() + cursor, values.size());
    cursor += values.size();
  }
};

}  // namespace hyperexpert::detail
