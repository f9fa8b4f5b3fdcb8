#pragma once

// What the language models return.

#include <vector>

#include "hyperexpert/autodiff/variable.hpp"

namespace hyperexpert {

/// A model's result: variables from a taped call, and tensors from an untaped one.
template <class B, class T, template <class, class> class Value = Variable>
struct Prediction {
  Value<B, T> logits;               // [batch, time, vocab_size]
  Value<B, Wide<T>> loss;           // cross_entropy + router_loss; only with targets
  Value<B, Wide<T>> cross_entropy;  // only with targets
  Value<B, Wide<T>> router_loss;    // MicroDeepSeek's, summed over the layers
  std::vector<std::vector<Index>>
      loads;  // MicroDeepSeek's [layer][expert]; none in a spliced layer
};

/// A block's input X and output Y, each [batch, time, n_embd]: what a hyper-expert trains on.
template <class B, class T>
struct BlockActivations {
  Tensor<B, T> x;
  Tensor<B, T> y;
};

}  // namespace hyperexpert
