#pragma once

#include <algorithm>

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

}  // namespace detail

/// The keys and values of some sequences of one length, in one RotaryAttention. It belongs to the
/// caller. It grows as they do, and forgets what a sliding window has passed.
template <class B, class T>
class RotaryCache : detail::MoveOnly {
  using Value = Variable<B, T>;

 public:
  /// The tokens so far, in each sequence.
  Index length() const { return length_; }

  /// Starts other sequences, in the same memory.
  void clear() { length_ = held_ = 0; }

  /// Adds the next tokens' keys and values [..., time, width], and attends to all that it has.
  Value attend(Recorder<B>& tape, const Value& q, const Value& k, const Value& v,
               const AttentionOptions& options) {
    const Index time = k.shape()[-2];
    const Index width = k.shape().width();
    require(k.size() > 0, "RotaryCache: the keys have shape ", k.shape(), ", and so no token");
    make_room({k.shape().rows() / time, time, width}, options.window);
    store(keys_, held_, time, k.data(), time);
    store(values_, held_, time, v.data(), time);
    held_ += time;
    length_ += time;

    tape.refuse_backward("attention read its keys from a RotaryCache");
    auto op =
        detail::plan_attention(tape, q, {held_, width}, keys_.data(), values_.data(), options);
    const Value y = output<T>(tape, q.shape());
    op.out = y.mutable_data();
    op.spare_keys = keys_.shape()[1] - held_;
    run<B>(op);
    return y;
  }

 private:
  void make_room(const Shape& added, Index window) {
    const Shape old = keys_.shape();
    const bool fits = old.rank() == 3 && old.with(1, added[1]) == added;
    require(fits || length_ == 0, "RotaryCache: it holds keys of shape ", old,
            ", which those of shape ", added, " cannot follow; clear it first");
    if (fits && held_ + added[1] <= old[1]) return;

    const Index kept = window > 0 ? std::min(held_, window - 1) : held_;
    const Index room = detail::round_up(kept + added[1] + kept / 2, 64);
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
  Index held_ = 0;
  Index length_ = 0;
};

}  // namespace hyperexpert
