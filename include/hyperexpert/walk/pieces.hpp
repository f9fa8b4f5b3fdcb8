#pragma once

// Where a walk keeps its hidden states. A piece of the text says itself how far it has come, and
// its file is replaced whole, so a walk that is killed at any moment goes on with no second copy.

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/data/shard.hpp"
#include "hyperexpert/io/safetensors_writer.hpp"
#include "hyperexpert/train/output_folder.hpp"

namespace hyperexpert::detail {

/// Some sequences' hidden states [sequences, time, d]. One that is not needed has no elements.
template <class T>
struct Piece {
  Index stage = 0;
  bool has_parted = false;     // whether a student has stood in for a block yet
  Tensor<EigenCpu, T> y{};     // the teacher's
  Tensor<EigenCpu, T> x{};     // those of the model with the students
  Tensor<EigenCpu, T> bare{};  // those of the model with no blocks in the students' places
};

/// A folder for pieces. One with no name is temporary.
class PieceFolder {
 public:
  HX_COLD explicit PieceFolder(std::filesystem::path path)
      : path_(std::move(path)), is_temporary_(path_.empty()) {
    if (is_temporary_) {
      std::string name = (std::filesystem::temp_directory_path() / "hyperexpert-XXXXXX").string();
      const bool is_made = ::mkdtemp(name.data()) != nullptr;
      require(is_made, "cannot make the folder ", name, ": ", system_message());
      path_ = name;
    }
    make_folder(path_);
  }
  PieceFolder(const PieceFolder&) = delete;
  PieceFolder& operator=(const PieceFolder&) = delete;
  ~PieceFolder() {
    std::error_code ignored;
    if (is_temporary_) remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path file(std::size_t piece) const {
    return path_ / concat("piece_", piece, ".safetensors");
  }

 private:
  std::filesystem::path path_;
  bool is_temporary_;
};

template <class T>
class PieceStore : public std::enable_shared_from_this<PieceStore<T>> {
 public:
  /// With no folder they stay in memory. Those in the folder count as this store's.
  PieceStore(std::size_t count, std::shared_ptr<const PieceFolder> folder)
      : pieces_(count), folder_(std::move(folder)) {
    for (std::size_t i = 0; i < count && folder_; ++i) {
      if (!exists(folder_->file(i))) continue;
      const Metadata notes = Safetensors(folder_->file(i)).metadata();
      pieces_[i] = {std::stoll(notes.at("stage")), notes.contains("has_parted")};
    }
  }

  std::size_t size() const { return pieces_.size(); }
  Index stage(std::size_t i) const { return pieces_[i].stage; }
  bool has_parted(std::size_t i) const { return pieces_[i].has_parted; }

  Piece<T> read(std::size_t i) const {
    Piece<T> piece = pieces_[i];
    if (!folder_ || piece.stage == 0) return piece;
    const Safetensors file(folder_->file(i));
    for (const auto& [name, stream] : streams_of(piece)) {
      if (file.contains(name)) *stream = file.read<EigenCpu, T>(name);
    }
    return piece;
  }

  void write(std::size_t i, Piece<T> piece) {
    if (folder_) {
      SafetensorsWriter writer;
      writer.metadata["stage"] = std::to_string(piece.stage);
      if (piece.has_parted) writer.metadata["has_parted"] = "yes";
      for (const auto& [name, stream] : streams_of(piece)) {
        if (stream->size() > 0) writer.add(name, std::exchange(*stream, {}));
      }
      writer.write(folder_->file(i));
    }
    pieces_[i] = std::move(piece);
  }

  void clear() {
    for (std::size_t i = 0; i < size(); ++i) {
      if (folder_) remove(folder_->file(i));
      pieces_[i] = {};
    }
  }

  /// Opens a piece's x and y as a shard of a Cache, until the piece is written again.
  /// `source` is what messages call it.
  std::function<Shard()> shard(std::size_t i, const std::string& source) const {
    return [this, kept = this->shared_from_this(), i, source, stage = stage(i)] {
      require(pieces_[i].stage == stage, source, " are gone: the walk has moved on");
      Shard opened = folder_ ? open_shard(Safetensors(folder_->file(i)))
                             : Shard{side_of(pieces_[i].x), side_of(pieces_[i].y)};
      opened.x.source = opened.y.source = source;
      return opened;
    };
  }

 private:
  static std::vector<std::pair<const char*, Tensor<EigenCpu, T>*>> streams_of(Piece<T>& piece) {
    return {{"y", &piece.y}, {"x", &piece.x}, {"bare", &piece.bare}};
  }

  std::vector<Piece<T>> pieces_;
  std::shared_ptr<const PieceFolder> folder_;
};

}  // namespace hyperexpert::detail
