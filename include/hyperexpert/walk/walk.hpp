#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "hyperexpert/data/cache.hpp"
#include "hyperexpert/walk/pieces.hpp"
#include "hyperexpert/walk/sensitivity.hpp"

namespace hyperexpert {

struct WalkOptions {
  /// The most bytes of hidden states that stay in the host's memory; by default an eighth of it.
  std::optional<double> memory{};
  std::filesystem::path work{};  // where more than that go; by default a temporary folder
  /// Goes on from the states in `work`, which must be of the same model, text and students.
  bool resume = false;
  OnPiece on_piece = [](Index /*layer*/, Index /*tokens*/) {};
};

/// The mean KL from the teacher on the held-out text, in nats.
struct HeldOutKl {
  double students = 0;
  double without = 0;  // with no blocks at all in the students' places
};

namespace detail {

/// Two streams, and a third for what is held out.
inline double stream_bytes(Index training_tokens, Index held_out_tokens, Index d, Index each) {
  return (2 * static_cast<double>(training_tokens) + 3 * static_cast<double>(held_out_tokens)) *
         static_cast<double>(d * each);
}

inline double default_stream_memory() { return static_cast<double>(EigenCpu::total_memory()) / 8; }

}  // namespace detail

/// Takes a text through a model, with one layer's weights in memory at a time, while students take
/// the places of its blocks. It keeps two streams of hidden states: the teacher's, and that of the
/// model with the students. So a student reads what those before it really give, and aims at the
/// teacher's own Y, which also undoes what it can of their errors.
template <class B, class T>
class Walk : detail::MoveOnly {
  using Value = Variable<B, T>;
  using Piece = detail::Piece<T>;
  using States = Tensor<EigenCpu, T>;
  using Forward = std::function<Value(Recorder<B>&, const Value&)>;

 public:
  /// A Hugging Face folder, and ids [sequences, time], some of which are held out.
  Walk(const std::filesystem::path& folder, const Tensor<B, std::int32_t>& ids,
       WalkOptions options = {})
      : Walk(LayerSource<B, T>(folder), WalkText::split(ids), std::move(options)) {}

  Walk(LayerSource<B, T> teacher, WalkText text, WalkOptions options = {})
      : teacher_(std::move(teacher)),
        text_(std::move(text)),
        options_(std::move(options)),
        ids_(pieces_of(text_.training)) {
    for (const HostIds& part : pieces_of(text_.openings)) ids_.push_back(part);
    training_ = ids_.size();
    for (const HostIds& part : pieces_of(text_.held_out)) ids_.push_back(part);
    require(!ids_.empty(), "Walk: the text is empty");
    store_ = std::make_shared<detail::PieceStore<T>>(ids_.size(), folder_if_needed());
    if (!options_.resume) store_->clear();
  }

  const LayerSource<B, T>& teacher() const { return teacher_; }
  Index depth() const { return teacher_.depth(); }
  Index layer() const { return layer_; }  // that it is at; −1 at first

  /// Each layer's M, from about so many tokens of the training text.
  std::vector<Tensor<EigenCpu, float>> sensitivities(Rng& rng, Index tokens = 8192) const {
    detail::require_positive("sensitivities", "tokens", tokens);
    return hyperexpert::sensitivities(teacher_, text_.sample(tokens), rng);
  }

  /// Goes on to a later layer, and returns the training text's X there, as the students so far make
  /// it, and the teacher's Y. They last until the next call. No weights stay in memory.
  Cache advance_to(Index layer) {
    require(layer_ < layer && layer < depth(), "Walk: it is at layer ", layer_, " of ", depth(),
            ", and cannot go on to ", layer);
    advance(0, at_block(layer));
    layer_ = layer;
    std::vector<std::function<detail::Shard()>> shards;
    const std::string name = detail::concat("the hidden states of layer ", layer);
    for (std::size_t i = 0; i < training_ && !has_left(layer); ++i)
      shards.push_back(store_->shard(i, name));
    return Cache(shards);
  }

  /// Puts a student, which maps each token's X to its Y, in the place of the current layer's block.
  /// It is freed once the text has gone through it.
  template <class S>
  void splice(S student) {
    set_student([own = std::make_shared<const S>(std::move(student))](
                    Recorder<B>& tape, const Value& x) { return own->forward(tape, x); });
  }

  /// The same for what is in the block's place of this layer.
  void replace(std::shared_ptr<const DecoderLayer<B, T>> layer) {
    set_student([own = std::move(layer)](Recorder<B>& tape, const Value& x) {
      return own->feed_forward(tape, x);
    });
  }

  /// Takes the held-out text through the rest of the model, and ends the walk.
  HeldOutKl finish() {
    require(training_ < ids_.size(), "Walk: no text is held out");
    advance(training_, at_input(depth()));
    layer_ = depth();
    const Bf16Products exact(false);
    const auto ends = teacher_.ends();
    HeldOutKl kl;
    for (std::size_t i = training_; i < ids_.size(); ++i) {
      const Piece piece = store_->read(i);
      if (!piece.has_parted) continue;
      const auto read = [&](Recorder<B>& tape, const Value& h) { return ends->finish(tape, h); };
      const Tensor<B, T> wanted = detail::untaped(on_device(piece.y), read);
      const auto weighted = [&](const States& last) {
        const auto mean = detail::untaped(on_device(last), [&](Recorder<B>& tape, const Value& h) {
          return linear_kl_divergence(tape, read(tape, h), ends->head(), wanted,
                                      {teacher_.options().logit_cap});
        });
        return double{mean.item()} * static_cast<double>(ids_[i].size()) /
               static_cast<double>(text_.held_out.size());
      };
      kl.students += weighted(piece.x);
      kl.without += weighted(piece.bare);
      options_.on_piece(depth(), 4 * ids_[i].size());
    }
    return kl;
  }

  // For a walk that resumes. It must be given the students again that it has not passed.

  /// Whether all of the text is past this layer's block.
  bool has_passed(Index layer) const { return least_stage(0) > at_block(layer); }

  /// Whether some of it is. The layer's X and Y are then to be had only after `rewind`.
  bool has_left(Index layer) const {
    for (std::size_t i = 0; i < ids_.size(); ++i) {
      if (store_->stage(i) > at_block(layer)) return true;
    }
    return false;
  }

  /// Starts over, with no students.
  void rewind() {
    store_->clear();
    student_ = {};
    layer_ = -1;
  }

 private:
  // A piece's stages, after 0 for its ids alone.
  static Index at_input(Index layer) { return 2 * layer + 1; }
  static Index at_block(Index layer) { return 2 * layer + 2; }

  std::vector<HostIds> pieces_of(const HostIds& ids) const {
    if (ids.size() > 0) detail::require_text("Walk", ids, teacher_.options());
    return detail::pieces_of(ids);
  }

  void set_student(Forward student) {
    require(layer_ >= 0 && layer_ < depth(), "Walk: it is at no layer: call advance_to first");
    student_ = std::move(student);
  }

  std::shared_ptr<const detail::PieceFolder> folder_if_needed() const {
    const double bytes =
        detail::stream_bytes(text_.training.size() + text_.openings.size(), text_.held_out.size(),
                             teacher_.options().n_embd, sizeof(T));
    if (bytes <= options_.memory.value_or(detail::default_stream_memory())) return nullptr;
    auto folder = std::make_shared<const detail::PieceFolder>(options_.work);
    detail::require_disk(folder->path(), "the hidden states", bytes, "piece_");
    return folder;
  }

  Index least_stage(std::size_t first) const {
    Index least = INT64_MAX;
    for (std::size_t i = first; i < ids_.size(); ++i) least = std::min(least, store_->stage(i));
    return least;
  }

  /// Brings the pieces from `first` on to a stage. A layer that gets no student is read once.
  void advance(std::size_t first, Index goal) {
    for (Index stage = least_stage(first); stage < goal; stage = least_stage(first)) {
      const Index number = (stage - 1) / 2;
      if (stage == 0) {
        embed(first);
      } else if (stage == at_block(layer_) && student_) {
        const auto layer = teacher_.attention(number);
        pass(first, stage, [&](Piece& piece, bool is_held_out) {
          leave_by_student(piece, *layer, is_held_out);
          return 0;
        });
      } else {
        pass_teacher(first, number, goal > at_block(number));
      }
      if (least_stage(first) > at_block(layer_)) student_ = {};
    }
  }

  /// change(piece, is_held_out) for the pieces that have come no further than `stage`. It returns
  /// how many times their tokens went through the teacher's layer.
  void pass(std::size_t first, Index stage, const std::function<Index(Piece&, bool)>& change) {
    for (std::size_t i = first; i < ids_.size(); ++i) {
      if (store_->stage(i) > stage) continue;
      std::optional<Bf16Products> exact;  // for what is reported
      if (i >= training_) exact.emplace(false);
      Piece piece = store_->read(i);
      const Index times = change(piece, i >= training_);
      store_->write(i, std::move(piece));
      options_.on_piece((stage - 1) / 2, times * ids_[i].size());
    }
  }

  void embed(std::size_t first) {
    const auto ends = teacher_.ends();
    for (std::size_t i = first; i < ids_.size(); ++i) {
      if (store_->stage(i) > 0) continue;
      const auto h = detail::untaped(copy_to<B>(ids_[i]), [&](Recorder<B>& tape, const auto& ids) {
        return ends->embed(tape, ids);
      });
      store_->write(i, {.stage = at_input(0), .y = on_host(h)});
      options_.on_piece(0, 0);
    }
  }

  void pass_teacher(std::size_t first, Index number, bool leaves) {
    bool needs_block = least_stage(first) == at_input(number);
    for (std::size_t i = first; i < ids_.size(); ++i) needs_block |= store_->has_parted(i);
    const auto layer = needs_block ? teacher_.layer(number) : teacher_.attention(number);
    const Forward attend = [&](auto& tape, const Value& h) { return layer->attend(tape, h); };
    const Forward block = [&](auto& tape, const Value& x) { return layer->feed_forward(tape, x); };
    pass(first, leaves ? at_block(number) : at_input(number), [&](Piece& piece, bool) -> Index {
      const bool enters = piece.stage == at_input(number);
      if (enters) {
        const States x = through(attend, piece.y);
        piece = {at_block(number), piece.has_parted, through(block, x),
                 piece.has_parted ? through(attend, piece.x) : x, through(attend, piece.bare)};
      }
      if (leaves) {
        piece.x = piece.has_parted ? through(block, piece.x) : States();
        piece.bare = through(block, piece.bare);
        leave(piece, *layer);
      }
      return enters ? 1 : 0;
    });
  }

  void leave_by_student(Piece& piece, const DecoderLayer<B, T>& layer, bool is_held_out) const {
    if (is_held_out && !piece.has_parted) piece.bare = piece.x;
    piece.x = through(student_, piece.x);
    require(piece.x.shape() == piece.y.shape(), "Walk: the student maps x of shape ",
            piece.y.shape(), " to ", piece.x.shape(), ", but y has the shape of x");
    piece.has_parted = true;
    leave(piece, layer);
  }

  static void leave(Piece& piece, const DecoderLayer<B, T>& layer) {
    ++piece.stage;
    if (!layer.layer_scalar) return;
    for (States* states : {&piece.y, &piece.x, &piece.bare})
      *states = through([&](auto& tape, const Value& y) { return layer.leave(tape, y); }, *states);
  }

  static States through(const Forward& forward, const States& states) {
    return states.size() > 0 ? on_host(detail::untaped(on_device(states), forward)) : states;
  }

  static Tensor<B, T> on_device(const States& states) {
    if constexpr (std::same_as<B, EigenCpu>) {
      return states;
    } else {
      return copy_to<B>(states);
    }
  }

  static States on_host(const Tensor<B, T>& states) {
    if constexpr (std::same_as<B, EigenCpu>) {
      return states;
    } else {
      return copy_to<EigenCpu>(states);
    }
  }

  LayerSource<B, T> teacher_;
  WalkText text_;
  WalkOptions options_;
  std::vector<HostIds> ids_;  // each piece's: the training text's, and then the held-out text's
  std::size_t training_ = 0;
  std::shared_ptr<detail::PieceStore<T>> store_;
  Index layer_ = -1;
  Forward student_;
};

}  // namespace hyperexpert
