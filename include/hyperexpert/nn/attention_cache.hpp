#pragma once

#include <algorithm>
#include <utility>

#include "hyperexpert/nn/layer.hpp"
#include "hyperexpert/ops/attention.hpp"

namespace hyperexpert {
namespace detail {

/// Copies `width` elements for each sequence, between arrays with different room for one.
template <class T>
struct CopySequences {
  T* to;
  Index to_stride;
  const T* from;
  Index from_stride;

  HX_KERNEL void operator()(Index sequence, Index i) const {
    to[sequence * to_stride + i] = static_cast<T>(widen(from[sequence * from_stride + i]));
  }
};

template <class Derived, class B, class T>
class SelfAttention;

}  // namespace detail

/// The keys and values of some sequences of one length, in one attention layer. It belongs to the
/// caller. It grows as they do, and forgets what a sliding window has passed.
template <class B, class T>
class AttentionCache : detail::MoveOnly {
  using Value = Variable<B, T>;

 public:
  /// The tokens so far, in each sequence.
  Index length() const { return length_; }

  /// Starts other sequences, in the same memory.
  void clear() { length_ = held_ = 0; }

  /// Forgets all but the first `length` tokens. False, with no change, if it has fewer, or a window
  /// has already dropped keys that the next token would see.
  bool rewind(Index length) {
    const Index left = held_ - (length_ - length);
    if (length > length_ || left < (held_ < length_ ? window_ - 1 : 0)) return false;
    held_ = left;
    length_ = length;
    return true;
  }

  /// Adds the next tokens' keys and values [..., time, width], and is `attention` over all so far.
  Value attend(Recorder<B>& tape, const Value& q, const Value& k, const Value& v,
               const AttentionOptions& options, const detail::DropoutMask& mask = {},
               const Positions<B>& positions = {}) {
    if (add(tape, k, v, options.window)) return attention(tape, q, k, v, options, mask, positions);
    auto op = detail::plan_attention(tape, q, {held_, k.shape().width()}, keys_.data(),
                                     values_.data(), options, positions);
    require(op.batch == keys_.shape()[0] && op.queries <= held_, name, ": the queries have shape ",
            q.shape(), ", but the keys ", k.shape());
    const Value y = output<T>(tape, q.shape());
    op.out = y.mutable_data();
    op.mask = mask;
    op.spare_keys = keys_.shape()[1] - held_;
    run<B>(op);
    return y;
  }

  /// For one sequence of at most `block_size` tokens: adds the next tokens' keys and values
  /// [time, width], with any leading axes of size 1, and returns those of all tokens so far.
  std::pair<Value, Value> append(Recorder<B>& tape, const Value& keys, const Value& values,
                                 Index block_size) {
    const Shape& shape = keys.shape();
    require(shape.rank() >= 2 && shape.rows() == shape[-2], name, ": the keys have shape ", shape,
            ", but must be one sequence [time, width]");
    reserve(shape.rows(), block_size);
    if (add(tape, keys, values, 0)) return {keys, values};
    const auto so_far = [&](const Tensor<B, T>& all) {
      const auto rows = all.reshape({all.shape()[1], shape.width()}).slice(0, held_);
      return tape.use(rows.reshape(shape.with(-2, held_)));
    };
    return {so_far(keys_), so_far(values_)};
  }

 private:
  template <class, class, class>
  friend class detail::SelfAttention;

  static constexpr const char* name = "AttentionCache";

  void claim(const void* layer) {
    require(length_ == 0 || layer == layer_, name,
            ": it holds another layer's keys and values; give each layer its own, or clear it");
    layer_ = layer;
  }

  /// Sequences of a bounded length get all their room at once.
  void reserve(Index added, Index block_size) {
    require(length_ + added <= block_size, name, ": the sequence has ", length_ + added,
            " tokens, but block_size is ", block_size);
    least_room_ = block_size;
  }

  /// Returns whether they are the first.
  bool add(Recorder<B>& tape, const Value& k, const Value& v, Index window) {
    require(k.shape().rank() >= 2 && k.size() > 0 && v.shape() == k.shape(), name,
            ": the keys have shape ", k.shape(), " and the values ", v.shape(),
            ", but both must be [..., time, width], and not empty");
    const Index time = k.shape()[-2];
    window_ = window;
    make_room({k.shape().rows() / time, time, k.shape().width()});
    store(keys_, held_, time, k.data(), time);
    store(values_, held_, time, v.data(), time);
    if (length_ > 0) tape.refuse_backward("attention read earlier tokens from an AttentionCache");
    held_ += time;
    length_ += time;
    return length_ == time;
  }

  void make_room(const Shape& added) {
    const Shape old = keys_.shape();
    const bool fits = old.rank() == 3 && old.with(1, added[1]) == added;
    require(fits || length_ == 0, name, ": it holds keys of shape ", old, ", which those of shape ",
            added, " cannot follow; clear it first");
    if (fits && held_ + added[1] <= old[1]) return;

    const Index kept = window_ > 0 ? std::min(held_, window_ - 1) : held_;
    const Index room = std::max(detail::round_up(kept + added[1] + kept / 2, 64), least_room_);
    for (Tensor<B, T>* all : {&keys_, &values_}) {
      auto moved = Tensor<B, T>::uninitialized(added.with(1, room));
      if (kept > 0) store(moved, 0, kept, all->data() + (held_ - kept) * added[2], old[1]);
      *all = moved;
    }
    held_ = kept;
  }

  /// Writes `count` rows of each sequence from row `first` on. The source has `rows` for each.
  static void store(Tensor<B, T>& all, Index first, Index count, const T* source, Index rows) {
    const Index width = all.shape()[2];
    for_each_cell<B>(all.shape()[0], count * width,
                     detail::CopySequences<T>{all.mutable_data() + first * width,
                                              all.shape()[1] * width, source, rows * width});
  }

  Tensor<B, T> keys_;  // [sequences, room, width]
  Tensor<B, T> values_;
  Index held_ = 0;  // the last tokens of `length_`
  Index length_ = 0;
  Index window_ = 0;
  Index least_room_ = 0;
  const void* layer_ = nullptr;
};

template <class B, class T>
using RotaryCache = AttentionCache<B, T>;

}  // namespace hyperexpert
