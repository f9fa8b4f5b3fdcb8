#pragma once

// Small caches, written where a test can damage them.

#include <numeric>

#include "hyperexpert/distill.hpp"
#include "io/files.hpp"

namespace caches {

using B = hx::EigenCpu;
using hx::Index;
using Matrix = hx::Tensor<B, float>;

inline std::vector<Index> all_rows(Index count) {
  std::vector<Index> rows(static_cast<std::size_t>(count));
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

/// value(row, column) in each cell.
template <class Value>
Matrix table(Index rows, Index width, const Value& value) {
  Matrix result({rows, width});
  for (Index at = 0; float& cell : result.mutable_span()) {
    cell = static_cast<float>(value(at / width, at % width));
    ++at;
  }
  return result;
}

struct Folder : files::Folder {
  /// Shards of `shard_rows` rows each, the last one shorter.
  hx::Cache cache(const Matrix& x, const Matrix& y, Index shard_rows = 1 << 20) const {
    for (Index first = 0; first < x.shape()[0]; first += shard_rows) {
      const Index end = std::min(first + shard_rows, x.shape()[0]);
      files::write_all(folder / (std::to_string(1'000'000 + first) + ".safetensors"),
                       {{"x", x.slice(first, end)}, {"y", y.slice(first, end)}});
    }
    return hx::Cache(folder);
  }
};

}  // namespace caches
