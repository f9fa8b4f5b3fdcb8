#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/io/npy.hpp"
#include "hyperexpert/io/safetensors.hpp"

namespace hyperexpert::detail {

/// Where some rows of a cache are: one safetensors file, or two .npy files.
struct ShardFiles {
  std::filesystem::path x;
  std::filesystem::path y;
  NpyOptions npy{};
};

/// A shard while it is open.
class Shard {
 public:
  /// One of its two tensors.
  class Side {
   public:
    Side(const Safetensors& file, std::string name) : file_(&file), name_(std::move(name)) {}
    Side(const std::filesystem::path& path, const NpyOptions& options) : npy_(Npy(path, options)) {}

    Shape shape() const { return npy_ ? npy_->shape() : file_->shape(name_); }

    void read(Index first_row, Index count, float* out) const {
      if (npy_) return npy_->read_rows<float>(first_row, count, out);
      file_->read_rows<float>(name_, first_row, count, out);
    }

   private:
    const Safetensors* file_ = nullptr;
    std::string name_;
    std::optional<Npy> npy_;
  };

  std::optional<Side> x;  // both are empty in a safetensors file that is no shard
  std::optional<Side> y;

  explicit Shard(const ShardFiles& files) : path_(files.x.string()) {
    if (files.x != files.y) {
      x.emplace(files.x, files.npy);
      y.emplace(files.y, files.npy);
      return;
    }
    file_.emplace(files.x);
    find(x, "x", "X");
    find(y, "y", "Y");
    require(x.has_value() == y.has_value(), path_, " has no tensor ", x ? "y" : "x",
            ": a shard needs the block's input x and its output y");
  }
  Shard(const Shard&) = delete;
  Shard& operator=(const Shard&) = delete;
  ~Shard() = default;

  /// That of x, once it is known to suit y's.
  Shape shape() const {
    const Shape in = x->shape();
    const Shape out = y->shape();
    const bool flattened =
        in.rank() != out.rank() && in.rows() == out.rows() && in.width() == out.width();
    require((in == out || flattened) && in.rank() > 0 && in.width() > 0, path_, ": x has shape ",
            in, " and y ", out, ", but they must have one shape [..., d]");
    return in;
  }

  /// The shard's rows where sequences start.
  std::vector<Index> offsets() const {
    require(file_ && file_->contains("offsets"), path_,
            " has no tensor offsets, the rows where its sequences start, which --chunk needs; "
            "capture writes safetensors shards that have it");
    const Shape sizes = file_->shape("offsets");
    std::vector<Index> rows(static_cast<std::size_t>(sizes.size()));
    file_->read_rows<Index>("offsets", 0, sizes.rows(), rows.data());
    const Index count = shape().rows();
    for (Index least = 0; const Index row : rows) {
      require(least <= row && row <= count, path_, ": its offsets must ascend within its ", count,
              " rows, but ", row, " is outside [", least, ", ", count, "]");
      least = row;
    }
    return rows;
  }

 private:
  void find(std::optional<Side>& side, const char* lower, const char* upper) const {
    require(!file_->contains(lower) || !file_->contains(upper), path_, " has both ", lower, " and ",
            upper, ": keep one");
    for (const char* name : {lower, upper}) {
      if (file_->contains(name)) side.emplace(*file_, name);
    }
  }

  std::string path_;
  std::optional<Safetensors> file_;
};

}  // namespace hyperexpert::detail
