#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/backend/cpu.hpp"
#include "hyperexpert/data/layer_folders.hpp"
#include "hyperexpert/io/npy.hpp"
#include "hyperexpert/io/safetensors.hpp"

namespace hyperexpert {
namespace detail {

/// A shard's x or y.
struct ShardSide {
  std::string source;  // for messages
  Shape shape;
  std::function<void(Index first_row, Index count, float* out)> read;
};

/// Some rows of a cache, while they are open.
struct Shard {
  ShardSide x;
  ShardSide y;
  std::optional<Safetensors> file{};

  /// The shard's rows where sequences start.
  std::vector<Index> offsets() const {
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

inline ShardSide side_of(const Tensor<EigenCpu, float>& tensor) {
  return {"the cache in memory", tensor.shape(), [tensor](Index first, Index count, float* out) {
            const Index width = tensor.shape().width();
            std::copy_n(tensor.data() + first * width, count * width, out);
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

/// By its bits, which also holds under -ffast-math.
HX_KERNEL bool is_finite(float value) {
  return (bit_cast<std::uint32_t>(value) & 0x7f800000U) != 0x7f800000U;
}

struct CountNonFinite {
  const float* values;
  Index size;
  float* count;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index /*row*/) const {
    const float sum =
        team.sum(size, [&](Index i) { return select(is_finite(values[i]), 0.F, 1.F); });
    team.once([&] { *count = sum; });
  }
};

}  // namespace detail

/// A block's inputs x and outputs y, a row to a token. It holds no file open, and no row of a file
/// in memory: a CacheReader does.
class Cache {
 public:
  /// Two tensors [..., d], which it shares and does not copy.
  Cache(const Tensor<EigenCpu, float>& x, const Tensor<EigenCpu, float>& y) {
    add([=] { return detail::Shard{detail::side_of(x), detail::side_of(y)}; });
  }

  /// A folder of safetensors shards, whose rows count on in name order, or of x.npy and y.npy.
  /// Other files are ignored. It checks every shard's header.
  explicit Cache(std::filesystem::path folder, const NpyOptions& npy = {})
      : folder_(std::move(folder)) {
    std::filesystem::path x;
    std::filesystem::path y;
    std::string hint;
    for (const std::filesystem::path& path : detail::list_folder(folder_)) {
      const std::string name = path.filename().string();
      if (name == "x.npy" || name == "X.npy") x = path;
      if (name == "y.npy" || name == "Y.npy") y = path;
      if (name.ends_with(".pt") || name.ends_with(".pth") || name.ends_with(".npz")) {
        hint = "; convert " + name + " with safetensors.torch.save_file or numpy.save";
      }
      if (!name.ends_with(".safetensors") || is_directory(path)) continue;
      if (detail::is_shard(Safetensors(path))) {
        add([path] { return detail::open_shard(Safetensors(path)); });
      } else {
        hint = "; " + name + " has neither tensor";
      }
    }
    if (!x.empty() && !y.empty()) {
      require(shards_.empty(), folder_.string(),
              " holds both safetensors shards and x.npy and y.npy: keep one kind");
      add([=] { return detail::Shard{detail::side_of(x, npy), detail::side_of(y, npy)}; });
    } else if (x != y) {
      hint = x.empty() ? "; x.npy is missing" : "; y.npy is missing";
    }
    require(
        !shards_.empty(), folder_.string(),
        " holds no cache: it needs .safetensors shards with tensors x and y, or x.npy and y.npy",
        hint);
  }

  std::string name() const { return folder_.empty() ? "the cache in memory" : folder_.string(); }
  const std::filesystem::path& folder() const { return folder_; }
  Index rows() const { return starts_.back(); }
  Index width() const { return width_; }

  /// Row 0 and the other rows where sequences start, from each shard's `offsets`.
  std::vector<Index> sequence_starts() const {
    std::vector<Index> rows{0};
    for (std::size_t i = 0; i < shards_.size(); ++i) {
      for (const Index offset : shards_[i]().offsets()) {
        const Index row = starts_[i] + offset;
        if (rows.back() < row && row < starts_.back()) rows.push_back(row);
      }
    }
    return rows;
  }

 private:
  friend class CacheReader;

  void add(std::function<detail::Shard()> open) {
    const detail::Shard shard = open();
    const Shape& in = shard.x.shape;
    const Shape& out = shard.y.shape;
    const bool flattened =
        in.rank() != out.rank() && in.rows() == out.rows() && in.width() == out.width();
    require((in == out || flattened) && in.rank() > 0 && in.width() > 0, shard.x.source,
            ": x has shape ", in, " and y ", out, ", but they must have one shape [..., d]");
    if (shards_.empty()) width_ = in.width();
    require(in.width() == width_, shard.x.source, " has width ", in.width(),
            ", but the shards before it have ", width_);
    shards_.push_back(std::move(open));
    starts_.push_back(rows() + in.rows());
  }

  std::filesystem::path folder_;
  std::vector<std::function<detail::Shard()>> shards_;  // each opens one
  std::vector<Index> starts_{0};  // each shard's first row, and then the total
  Index width_ = 0;
};

/// Some rows of a cache, as [rows, d] on the host.
struct Tokens {
  Index rows = 0;
  Index width = 0;
  std::vector<float> x{};
  std::vector<float> y{};

  /// x, y or other values of their shape, as an Eigen array.
  auto table(const std::vector<float>& values) const {
    return Eigen::Map<const RowMajorMatrix<float>>(values.data(), rows, width).array();
  }
};

/// Reads a cache, which must outlive it, with one shard open at a time. Use one for each thread.
class CacheReader {
 public:
  explicit CacheReader(const Cache& cache) : cache_(cache) {}

  /// The result lasts until the next read. Ascending rows are fastest. A value that is not finite
  /// is an error that names the file and the row within it.
  const Tokens& read(std::span<const Index> rows) {
    const Index d = cache_.width();
    tokens_.rows = std::ssize(rows);
    tokens_.width = d;
    tokens_.x.resize(static_cast<std::size_t>(tokens_.rows * d));
    tokens_.y.resize(tokens_.x.size());
    const Index* row = rows.data();
    for (Index done = 0, count = 1; done < tokens_.rows; done += count) {
      open_shard_of(row[done]);
      const Index most = std::min(tokens_.rows - done, end_ - row[done]);
      count = 1;
      while (count < most && row[done + count] == row[done] + count) ++count;
      read_side(shard_->x, "x", row[done] - begin_, count, tokens_.x.data() + done * d);
      read_side(shard_->y, "y", row[done] - begin_, count, tokens_.y.data() + done * d);
    }
    return tokens_;
  }

  /// use(tokens, first) for each piece of at most `piece` rows; `first` counts within `rows`.
  template <class Use>
  void for_each_piece(std::span<const Index> rows, std::size_t piece, const Use& use) {
    for (std::size_t first = 0; first < rows.size(); first += piece) {
      use(read(rows.subspan(first, std::min(piece, rows.size() - first))), first);
    }
  }

 private:
  void open_shard_of(Index row) {
    if (begin_ <= row && row < end_) return;
    require(0 <= row && row < cache_.rows(), cache_.name(), " has ", cache_.rows(),
            " rows, and no row ", row);
    const auto next = std::upper_bound(cache_.starts_.begin(), cache_.starts_.end(), row);
    end_ = begin_;
    shard_.reset();
    shard_ = cache_.shards_[static_cast<std::size_t>(next - cache_.starts_.begin() - 1)]();
    for (const Shape& shape : {shard_->x.shape, shard_->y.shape}) {
      require(shape.rows() == next[0] - next[-1] && shape.width() == cache_.width(),
              shard_->x.source, " has changed since the cache was opened");
    }
    begin_ = next[-1];
    end_ = next[0];
  }

  void read_side(const detail::ShardSide& side, const char* name, Index first, Index count,
                 float* out) const {
    const Index d = cache_.width();
    side.read(first, count, out);
    float bad = 0;
    for_each_row<EigenCpu>(1, count * d, detail::CountNonFinite{out, count * d, &bad});
    if (bad == 0) return;
    const Index at = std::find_if_not(out, out + count * d, detail::is_finite) - out;
    detail::fail(side.source, ": ", name, " is not finite at row ", first + at / d, ", column ",
                 at % d, ", where it is ", out[at],
                 ". Capture it again, in bf16 or fp32 if fp16 overflowed");
  }

  const Cache& cache_;
  std::optional<detail::Shard> shard_;
  Index begin_ = 0;  // the open shard's rows
  Index end_ = 0;
  Tokens tokens_;
};

}  // namespace hyperexpert
