#pragma once

#include <algorithm>
#include <any>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/data/finite_rows.hpp"
#include "hyperexpert/data/layer_folders.hpp"
#include "hyperexpert/data/pairs.hpp"
#include "hyperexpert/data/shard.hpp"

namespace hyperexpert {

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

  /// The same on a GPU. Training there reads them in place, and only samples come to the host.
  template <class B>
    requires(!B::is_host)
  Cache(const Tensor<B, float>& x, const Tensor<B, float>& y) : on_device_(detail::Pairs<B>{x, y}) {
    add([=] {
      return detail::Shard{{detail::cache_in_memory, x.shape()},
                           {detail::cache_in_memory, y.shape()}};
    });
    download_ = [pairs = detail::Pairs<B>{x, y}](std::span<const Index> rows, float* to_x,
                                                 float* to_y) {
      const detail::Pairs<B> some = pairs.at(rows);
      B::download(to_x, some.x.data(), some.x.bytes());
      B::download(to_y, some.y.data(), some.y.bytes());
    };
    detail::require_finite_side("x", x);
    detail::require_finite_side("y", y);
  }

  /// A folder of safetensors shards, whose rows count on in name order, or of x.npy and y.npy.
  /// Other files are ignored. It checks every shard's header, and that none changes afterwards.
  HX_COLD explicit Cache(std::filesystem::path folder, const NpyOptions& npy = {})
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

  /// Shards that are opened when they are read.
  explicit Cache(const std::vector<std::function<detail::Shard()>>& shards) {
    for (const auto& open : shards) add(open);
  }

  std::string name() const { return folder_.empty() ? detail::cache_in_memory : folder_.string(); }
  const std::filesystem::path& folder() const { return folder_; }
  Index rows() const { return starts_.back(); }
  Index width() const { return width_; }

  /// "teacher" and "layer", where the shards say which model and block they were captured from.
  const Metadata& provenance() const { return provenance_; }

  /// Row 0 and the other rows where sequences start, from each shard's `offsets`.
  HX_COLD std::vector<Index> sequence_starts() const {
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

  HX_COLD void add(const std::function<detail::Shard()>& open,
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
  std::any on_device_;  // the Pairs<B> of a cache on a GPU
  std::function<void(std::span<const Index> rows, float* x, float* y)> download_;
};

/// Some rows of a cache, as [rows, d] on the host.
struct Tokens {
  Index rows = 0;
  Index width = 0;
  std::vector<float> x{};
  std::vector<float> y{};

  /// Σ term(at)² in double, over the places of one row in x or y.
  template <class Term>
  double energy(Index row, const Term& term) const {
    double sum = 0;
    for (Index at = row * width; at < (row + 1) * width; ++at) {
      const double value = term(static_cast<std::size_t>(at));
      sum += value * value;
    }
    return sum;
  }
  double input_energy(Index row) const {
    return energy(row, [&](std::size_t at) { return x[at]; });
  }
  double output_energy(Index row) const {
    return energy(row, [&](std::size_t at) { return y[at]; });
  }
  double change_energy(Index row) const {
    return energy(row, [&](std::size_t at) { return double{y[at]} - x[at]; });
  }

  /// x, y or other values of their shape, as an Eigen array.
  template <class T>
  auto table(const std::vector<T>& values) const {
    return Eigen::Map<const RowMajorMatrix<T>>(values.data(), rows, width).array();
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
    if (cache_.download_) {
      for (const Index row : rows) require_row(row);
      cache_.download_(rows, tokens_.x.data(), tokens_.y.data());
      return tokens_;
    }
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

  /// The same on back end B.
  template <class B>
  detail::Pairs<B> read_on(std::span<const Index> rows) {
    if constexpr (B::is_host) {
      const Shape shape{read(rows).rows, cache_.width()};
      return {Tensor<B, float>::view(shape, tokens_.x), Tensor<B, float>::view(shape, tokens_.y)};
    } else if (const auto* pairs = std::any_cast<detail::Pairs<B>>(&cache_.on_device_)) {
      for (const Index row : rows) require_row(row);
      return pairs->at(rows);
    } else {
      const Shape shape{read(rows).rows, cache_.width()};
      return {Tensor<B, float>(shape, tokens_.x), Tensor<B, float>(shape, tokens_.y)};
    }
  }

  /// use(tokens, first) for each piece of at most `piece` rows; `first` counts within `rows`.
  template <class Use>
  void for_each_piece(std::span<const Index> rows, std::size_t piece, const Use& use) {
    in_pieces(rows, piece, [&](auto some, std::size_t first) { use(read(some), first); });
  }

  /// The same with use(pairs, first), on back end B.
  template <class B, class Use>
  void for_each_piece_on(std::span<const Index> rows, std::size_t piece, const Use& use) {
    in_pieces(rows, piece, [&](auto some, std::size_t first) { use(read_on<B>(some), first); });
  }

 private:
  template <class Use>
  static void in_pieces(std::span<const Index> rows, std::size_t piece, const Use& use) {
    for (std::size_t first = 0; first < rows.size(); first += piece)
      use(rows.subspan(first, std::min(piece, rows.size() - first)), first);
  }

  void require_row(Index row) const {
    if (row < 0 || row >= cache_.rows())
      detail::fail(cache_.name(), " has ", cache_.rows(), " rows, and no row ", row);
  }

  void open_shard_of(Index row) {
    if (begin_ <= row && row < end_) return;
    require_row(row);
    const auto next = std::upper_bound(cache_.starts_.begin(), cache_.starts_.end(), row);
    end_ = begin_;
    shard_.reset();
    shard_ = cache_.shards_[static_cast<std::size_t>(next - cache_.starts_.begin() - 1)]();
    begin_ = next[-1];
    end_ = next[0];
  }

  void read_side(const detail::ShardSide& side, const char* name, Index first, Index count,
                 float* out) const {
    side.read(first, count, out);
    detail::require_finite_rows(side.source, name, first, out, count, cache_.width());
  }

  const Cache& cache_;
  std::optional<detail::Shard> shard_;
  Index begin_ = 0;  // the open shard's rows
  Index end_ = 0;
  Tokens tokens_;
};

}  // namespace hyperexpert
