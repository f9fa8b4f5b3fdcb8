#pragma once

// The layers of a job, and the checks that come before any work.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <numeric>
#include <string>
#include <system_error>
#include <vector>

#include "hyperexpert/distill/students.hpp"

namespace hyperexpert::detail {

/// Tells caches apart by where their sequences start.
inline std::string offsets_fingerprint(const Cache& cache) {
  const std::vector<Index> starts = cache.sequence_starts();
  std::uint64_t hash = 0;
  for (const Index row : starts) hash = random_bits(hash, static_cast<std::uint64_t>(row));
  return concat(starts.size(), " sequences, hash ", &std::hex, hash);
}

/// Reads all of a cache that takes a second or so, for its values that are not finite. In a larger
/// one, they show when training meets them.
inline void scan_if_small(const Cache& cache) {
  if (cache.rows() * cache.width() > (Index{1} << 28)) return;
  CacheReader reader(cache);
  const Index piece = ceil_div(1 << 16, cache.width());
  std::vector<Index> rows;
  for (Index first = 0; first < cache.rows(); first += piece) {
    rows.resize(static_cast<std::size_t>(std::min(piece, cache.rows() - first)));
    std::iota(rows.begin(), rows.end(), first);
    reader.read(rows);
  }
}

/// Checkpoints that are there already count as room, since the run replaces them.
inline void require_disk(const std::filesystem::path& out, double bytes) {
  std::filesystem::path existing = absolute(out);
  while (!exists(existing)) existing = existing.parent_path();
  require(is_directory(existing), "cannot write into ", out.string(), ": ", existing.string(),
          " is not a folder");
  auto room = static_cast<double>(space(existing).available);
  if (bytes > room && exists(out)) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(out)) {
      std::error_code gone;  // another rank may just have removed it
      const auto size = static_cast<double>(entry.file_size(gone));
      if (!gone && entry.path().filename().string().find("checkpoint") != std::string::npos)
        room += size;
    }
  }
  require(bytes <= room, out.string(), ": the experts and checkpoints need ",
          format_count(static_cast<Index>(bytes)), " bytes, but the disk has room for ",
          format_count(static_cast<Index>(room)));
}

/// A layer that this process works on.
struct LayerJob {
  std::size_t index;  // among the job's layers
  std::string name;
  Cache cache;
  RunFolder folder;

  std::string label() const { return name.empty() ? "expert" : name; }
};

}  // namespace hyperexpert::detail
