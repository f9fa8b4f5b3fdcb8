#pragma once

// Runs a Decoder's layers, and keeps no more of each than a backward pass needs.

#include <span>

#include "hyperexpert/models/decoder_layer.hpp"
#include "hyperexpert/nn/block_cache.hpp"
#include "hyperexpert/nn/recompute.hpp"

namespace hyperexpert::detail {

template <class M>
bool has_trained_parameter(const M& module) {
  bool found = false;
  for_each_leaf(module, [&]<class Leaf>(const Path& /*path*/, const Leaf& leaf) {
    if constexpr (is_instance<Leaf, Parameter>) found = found || !leaf.frozen();
  });
  return found;
}

/// For its life, not even a parameter that `visit` leaves out can make the tape record.
template <class B>
class NoParameterGradients {
 public:
  explicit NoParameterGradients(Recorder<B>& tape)
      : tape_(tape), before_(tape.trains_parameters()) {
    tape.set_trains_parameters(false);
  }
  NoParameterGradients(const NoParameterGradients&) = delete;
  NoParameterGradients& operator=(const NoParameterGradients&) = delete;
  ~NoParameterGradients() { tape_.set_trains_parameters(before_); }

 private:
  Recorder<B>& tape_;
  bool before_;
};

template <class B, class T>
struct LayerStack {
  std::span<const DecoderLayer<B, T>> layers;
  Positions<B> positions{};
  BlockCache<B, T>* caches = nullptr;  // optional, one for each layer
  bool recomputes = false;

  /// Until something needs a gradient, each layer overwrites h, and keeps nothing.
  Variable<B, T> operator()(Recorder<B>& tape, Variable<B, T> h) const {
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const auto& layer = layers[i];
      AttentionCache<B, T>* past = caches != nullptr ? &caches[i].attention : nullptr;
      if (h.needs_grad() || (tape.trains_parameters() && has_trained_parameter(layer))) {
        h = recomputes ? recompute(tape, layer, h, past, positions)
                       : layer.forward(tape, h, past, positions);
      } else {
        const Scope<B> scratch(tape);
        const NoParameterGradients<B> unrecorded(tape);
        B::copy(h.mutable_data(), layer.forward(tape, h, past, positions).data(),
                bytes_of<T>(h.size()));
      }
    }
    return h;
  }
};

}  // namespace hyperexpert::detail
