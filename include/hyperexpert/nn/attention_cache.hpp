#pragma once

#include <utility>

#include "hyperexpert/nn/layer.hpp"

namespace hyperexpert {

/// One sequence's keys and values in one attention layer. It belongs to the caller.
template <class B, class T>
class AttentionCache : detail::MoveOnly {
  using Value = Variable<B, T>;

 public:
  /// The tokens so far.
  Index length() const { return length_; }

  /// Starts another sequence, in the same memory.
  void clear() { length_ = 0; }

  /// Adds the next tokens' keys and values [time, width], with any leading axes of size 1, and
  /// returns those of all tokens so far, of which there may be `block_size`.
  std::pair<Value, Value> append(Recorder<B>& tape, const Value& keys, const Value& values,
                                 Index block_size) {
    const Shape& shape = keys.shape();
    require(shape.rank() >= 2 && shape.rows() == shape[-2] && values.shape() == shape,
            "AttentionCache: the keys have shape ", shape, " and the values ", values.shape(),
            ", but both must be one sequence [time, width]");
    const Index end = length_ + shape.rows();
    require(end <= block_size, "AttentionCache: the sequence has ", end,
            " tokens, but block_size is ", block_size);
    const Shape room{2, block_size, shape.width()};
    if (stored_.shape() != room) {
      require(length_ == 0, "AttentionCache: it holds another layer's keys and values, of shape ",
              stored_.shape(), ", not ", room, "; give each layer its own");
      stored_ = stored_.uninitialized(room);
    }
    const Index first = std::exchange(length_, end);
    const auto store = [&](Index half, const Value& rows) {
      auto all = stored_.slice(half, half + 1).reshape({block_size, shape.width()}).slice(0, end);
      B::copy(all.slice(first, end).mutable_data(), rows.data(), detail::bytes_of<T>(rows.size()));
      return first == 0 ? rows : tape.use(all.reshape(shape.with(-2, end)));
    };
    if (first > 0) tape.refuse_backward("attention read earlier tokens from an AttentionCache");
    return {store(0, keys), store(1, values)};
  }

 private:
  Tensor<B, T> stored_;  // [2, block_size, width]
  Index length_ = 0;
};

}  // namespace hyperexpert
