#pragma once

// What goes into a Decoder's feed-forward blocks, and what comes out.

#include <cstdint>
#include <vector>

#include "hyperexpert/models/decoding.hpp"
#include "hyperexpert/models/prediction.hpp"

namespace hyperexpert::detail {

template <class B, class T>
BlockActivations<B, T> with_output(const DecoderLayer<B, T>& layer, const Tensor<B, T>& x) {
  return {x, infer_by_token(x, [&](Recorder<B>& tape, const Variable<B, T>& part) {
            return layer.feed_forward(tape, part);
          })};
}

template <class B, class T>
BlockActivations<B, T> capture_layer(const Decoder<B, T>& model, const Tensor<B, std::int32_t>& ids,
                                     std::size_t layer) {
  const auto& own = model.layers[layer];
  const LayerStack<B, T> earlier{{model.layers.data(), layer}};
  return with_output(own,
                     infer_tiled(ids, ids.shape()[1], [&](Recorder<B>& tape, const auto& part) {
                       return own.attend(tape, earlier(tape, model.embed(tape, part)));
                     }));
}

/// Given the first layer's.
template <class B, class T>
std::vector<BlockActivations<B, T>> capture_all(const Decoder<B, T>& model,
                                                const BlockActivations<B, T>& first) {
  std::vector<BlockActivations<B, T>> all{first};
  for (std::size_t i = 1; i < model.layers.size(); ++i) {
    const auto x = infer_by_sequence(all.back().y, [&](Recorder<B>& tape, const Variable<B, T>& y) {
      return model.layers[i].attend(tape, model.layers[i - 1].leave(tape, y));
    });
    all.push_back(with_output(model.layers[i], x));
  }
  return all;
}

}  // namespace hyperexpert::detail
