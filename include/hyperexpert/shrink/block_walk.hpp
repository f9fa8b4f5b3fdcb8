#pragma once

#include <cstdint>

#include "hyperexpert/data/cache.hpp"
#include "hyperexpert/models/decoder.hpp"

namespace hyperexpert {

/// Takes a text through a model a layer at a time, while its blocks are replaced. A student then
/// reads what the students before it really give, and aims at the teacher's own Y, so it also
/// undoes what it can of their errors. The model must outlive the walk.
template <class B, class T>
class BlockWalk {
  using Value = Variable<B, T>;

 public:
  /// It holds two fp32 values for each token and channel.
  BlockWalk(const Decoder<B, T>& model, const Tensor<B, std::int32_t>& ids)
      : model_(model), ids_(ids) {
    require(ids.shape().rank() == 2 && ids.size() > 0, "BlockWalk: the ids have shape ",
            ids.shape(), ", but must be [sequences, time] and not empty");
    const Shape shape = ids.shape().appended(model.options().n_embd);
    detail::require_memory<B>("BlockWalk", 2.0 * sizeof(float) * static_cast<double>(shape.size()));
    x_ = Tensor<B, float>::uninitialized(shape);
    y_ = Tensor<B, float>::uninitialized(shape);
  }

  /// Goes on to a later layer, and returns its X and Y. They hold until the next call.
  Cache advance_to(Index layer) {
    require(layer_ < layer && layer < model_.depth(), "BlockWalk: it is at layer ", layer_, " of ",
            model_.depth(), ", and cannot go on to ", layer);
    const Index sequences = ids_.shape()[0];
    const Index batch = detail::ceil_div(detail::inference_tile, ids_.shape()[1]);
    for (; layer_ < layer; ++layer_) {
      for (Index row = 0; row < sequences; row += batch)
        step(row, detail::smaller(row + batch, sequences));
    }
    return {x_, y_};
  }

  /// Says that the current layer's block was replaced. Until then, one stream serves for both.
  void note_replacement() { has_parted_ = true; }

 private:
  void step(Index first, Index end) {
    Recorder<B>& tape = detail::inference_recorder<B>();
    const detail::Scope<B> scratch(tape);
    const auto read = [&](const Tensor<B, float>& all) {
      const auto part = all.slice(first, end);
      const Value value = output<T>(tape, part.shape());
      detail::convert<B>(value.mutable_data(), part.data(), part.size());
      return value;
    };
    const auto write = [&](Tensor<B, float>& all, const Value& value) {
      detail::convert<B>(all.slice(first, end).mutable_data(), value.data(), value.size());
    };
    const auto* next = model_.layers.data() + layer_ + 1;
    const auto enter = [&](const Value& y) { return next->attend(tape, next[-1].leave(tape, y)); };

    const Value x = layer_ < 0
                        ? next->attend(tape, model_.embed(tape, tape.use(ids_.slice(first, end))))
                        : enter(read(y_));
    write(y_, next->feed_forward(tape, x));
    write(x_, has_parted_ && layer_ >= 0 ? enter(next[-1].feed_forward(tape, read(x_))) : x);
  }

  const Decoder<B, T>& model_;
  Tensor<B, std::int32_t> ids_;
  Tensor<B, float> x_;  // as the model is now
  Tensor<B, float> y_;  // as the teacher gave it
  Index layer_ = -1;
  bool has_parted_ = false;
};

}  // namespace hyperexpert
