#pragma once

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "hyperexpert/backend/cpu.hpp"
#include "hyperexpert/io/npy.hpp"
#include "hyperexpert/io/safetensors.hpp"

namespace hyperexpert::detail {

inline constexpr const char* cache_in_memory = "the cache in memory";

/// A shard's x or y.
struct ShardSide {
  std::string source;  // for messages
  Shape shape;
  std::function<void(Index first_row, Index count, float* out)> read{};
};

/// Some rows of a cache, while they are open.
struct Shard {
  ShardSide x;
  ShardSide y;
  std::optional<Safetensors> file{};

  /// The shard's rows where sequences start.
  HX_COLD std::vector<Index> offsets() const {
    require(file && file->contains("offsets"), x.source,
            " has no tensor offsets, the rows where its sequences start, which `chunk` needs; "
            "capture writes safetensors shards that have it");
    std::vector<Index> rows = file->read<EigenCpu, Index>("offsets").to_vector();
    const Index count = x.shape.rows();
    for (Index least = 0; const Index row : rows) {
      require(least <= row && row <= count, x.source, ": its offsets must ascend within its ",
              count, " rows, but ", row, " is outside [", least, ", ", count, "]");
      least = row;
    }
    return rows;
  }
};

template <class T>
ShardSide side_of(const Tensor<EigenCpu, T>& tensor) {
  return {cache_in_memory, tensor.shape(), [tensor](Index first, Index count, float* out) {
            const Index width = tensor.shape().width();
            if constexpr (std::same_as<T, float>) {
              std::copy_n(tensor.data() + first * width, count * width, out);
            } else {
              convert_values(out, tensor.data() + first * width, count * width);
            }
          }};
}

inline ShardSide side_of(const std::filesystem::path& path, const NpyOptions& options) {
  const Npy npy(path, options);
  return {path.string(), npy.shape(),
          [npy](Index first, Index count, float* out) { npy.read_rows(first, count, out); }};
}

inline ShardSide side_of(const Safetensors& file, const char* lower, const char* upper) {
  require(!file.contains(lower) || !file.contains(upper), file.path(), " has both ", lower, " and ",
          upper, ": keep one");
  require(file.contains(lower) || file.contains(upper), file.path(), " has no tensor ", lower,
          ": a shard needs the block's input x and its output y");
  const StoredTensor& tensor = stored(file, file.contains(lower) ? lower : upper);
  return {file.path(), tensor.shape, [tensor](Index first, Index count, float* out) {
            tensor.read_rows(DType::fp32, first, count, out);
          }};
}

inline bool is_shard(const Safetensors& file) {
  return file.contains("x") || file.contains("X") || file.contains("y") || file.contains("Y");
}

inline Shard open_shard(const Safetensors& file) {
  return {side_of(file, "x", "X"), side_of(file, "y", "Y"), file};
}

/// Whether a file with no x or y was meant as a shard: its name is a shard's but for the digits, or
/// it holds a pair of tensors of one shape, and little else.
inline bool resembles_shard(const Safetensors& file, std::string shard_path) {
  std::string path = file.path();
  for (std::string* text : {&path, &shard_path})
    std::erase_if(*text, [](char letter) { return '0' <= letter && letter <= '9'; });
  const std::vector<std::string> names = file.names();
  for (std::size_t i = 0; i < names.size() && names.size() <= 3; ++i) {
    const Shape& shape = file.shape(names[i]);
    for (std::size_t j = 0; j < i; ++j) {
      if (shape.rank() > 1 && shape == file.shape(names[j])) return true;
    }
  }
  return path == shard_path;
}

/// Changes when the file is written or replaced.
inline std::string stamp_of(const std::filesystem::path& path) {
  struct stat status{};
  ::stat(path.c_str(), &status);
  std::error_code gone;
  const auto written = static_cast<Index>(last_write_time(path, gone).time_since_epoch().count());
  return concat(status.st_ino, ' ', status.st_size, ' ', written);
}

}  // namespace hyperexpert::detail
