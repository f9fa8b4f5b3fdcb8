#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/data/layer_folders.hpp"
#include "hyperexpert/data/shard.hpp"

namespace hyperexpert {
namespace detail {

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

/// What a shard's or an expert's metadata says of its "teacher" and "layer".
inline Metadata provenance_of(const Safetensors& file) {
  Metadata found = file.metadata();
  std::erase_if(
      found, [](const auto& entry) { return entry.first != "teacher" && entry.first != "layer"; });
  return found;
}

/// A block's inputs x and outputs y, a row to a token. It holds no file open, and no row of a file
/// in memory: a CacheReader does.
class Cache {
 public:
  /// Two tensors [..., d], which it shares and does not copy.
  Cache(const Tensor<EigenCpu, float>& x, const Tensor<EigenCpu, float>& y) {
    add([=] { return detail::Shard{detail::side_of(x), detail::side_of(y)}; });
  }

  /// A folder of safetensors shards, whose rows count on in name order, or of x.npy and y.npy.
  /// Other files are ignored. It checks every shard's header, and that none changes afterwards.
  explicit Cache(std::filesystem::path folder, const NpyOptions& npy = {})
      : folder_(std::move(folder)) {
    detail::require_whole_cache(folder_);
    std::vector<std::filesystem::path> others;
    std::string last_shard;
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
        add([path] { return detail::open_shard(Safetensors(path)); }, {path});
        last_shard = path.string();
      } else {
        hint = "; " + name + " has neither tensor";
        others.push_back(path);
      }
    }
    for (const std::filesystem::path& path : others) {
      const Safetensors file(path);
      require(!detail::resembles_shard(file, last_shard), file.path(),
              " looks like a shard, but has neither tensor x nor y: it holds ",
              detail::list_names(file.names()), ". Rename them, or move the file away");
    }
    if (!x.empty() && !y.empty()) {
      require(shards_.empty(), folder_.string(),
              " holds both safetensors shards and x.npy and y.npy: keep one kind");
      add([=] { return detail::Shard{detail::side_of(x, npy), detail::side_of(y, npy)}; }, {x, y});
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

  /// "teacher" and "layer", where the shards say which model and block they were captured from.
  const Metadata& provenance() const { return provenance_; }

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

  void add(const std::function<detail::Shard()>& open,
           const std::vector<std::filesystem::path>& files = {}) {
    std::map<std::filesystem::path, std::string> stamps;
    for (const std::filesystem::path& path : files) stamps[path] = detail::stamp_of(path);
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
    for (const auto& [key, value] : shard.file ? provenance_of(*shard.file) : Metadata{}) {
      const std::string& first = provenance_.emplace(key, value).first->second;
      require(first == value, shard.x.source, " is of ", key, ' ', detail::quote(value),
              ", but the shards before it of ", detail::quote(first), ": this mixes two captures");
    }
    shards_.emplace_back([open, stamps] {
      detail::Shard opened = open();
      for (const auto& [path, stamp] : stamps) {
        require(detail::stamp_of(path) == stamp, path.string(),
                " has changed since the cache was opened");
      }
      return opened;
    });
    starts_.push_back(rows() + in.rows());
  }

  std::filesystem::path folder_;
  std::vector<std::function<detail::Shard()>> shards_;  // each opens one
  std::vector<Index> starts_{0};  // each shard's first row, and then the total
  Index width_ = 0;
  Metadata provenance_;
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
