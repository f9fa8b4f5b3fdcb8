#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "hyperexpert/nn/layer.hpp"
#include "hyperexpert/ops/dropout.hpp"

namespace hyperexpert {

struct DropoutOptions {
  double p = 0.5;
};

/// In training, zeroes each element with probability p and scales the rest by 1 / (1 − p).
template <class B, class T>
class Dropout : public Layer<Dropout<B, T>, B, T> {
  static_assert(detail::check_layer_types<B, T>());

 public:
  static constexpr std::size_t tape_nodes = 1;

  Dropout(const DropoutOptions& options, Rng& rng) : p_(options.p), stream_{.key = rng.next()} {
    require(p_ >= 0 && p_ <= 1, "Dropout: the probability must be in [0, 1], but is ", p_);
  }

  Variable<B, T> forward(Recorder<B>& tape, const Variable<B, T>& x) const {
    return detail::dropout(tape, x, next_mask(tape));
  }

  /// For ops that drop as they go. Outside training it keeps all, and changes nothing in the layer.
  detail::DropoutMask next_mask(const Recorder<B>& tape) const {
    if (!tape.training() || p_ == 0) return {};
    std::uint64_t call = tape.replaying() ? 0 : stream_.calls++;
    tape.same_on_replay(std::span<std::uint64_t>(&call, 1));
    return {detail::random_bits(detail::random_bits(stream_.key, stream_.rank), call),
            static_cast<std::int32_t>(std::ceil(p_ * 0x1p30)), p_ < 1 ? 1 / (1 - p_) : 0};
  }

  void visit(auto&& member) const { member("stream", stream_); }

 private:
  double p_;
  mutable detail::DropoutStream stream_;
};

}  // namespace hyperexpert
