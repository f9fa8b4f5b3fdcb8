#pragma once

// The token ids that a walk takes through a model.

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "hyperexpert/backend/cpu.hpp"
#include "hyperexpert/models/decoder_options.hpp"
#include "hyperexpert/models/generation.hpp"

namespace hyperexpert {

/// [sequences, time]
using HostIds = Tensor<EigenCpu, std::int32_t>;

/// Called after each piece of a text, with the tokens that went through the layer; a token that
/// went back counts twice. The head is layer `depth`. Throw to stop the work.
using OnPiece = std::function<void(Index layer, Index tokens)>;

namespace detail {

/// `count` sequences that lie evenly over the ids, and the others.
HX_COLD std::pair<HostIds, HostIds> spread_sample(const HostIds& ids, Index count) {
  const Index all = ids.shape()[0];
  count = std::min(count, all);
  HostIds some(ids.shape().with(0, count));
  HostIds others(ids.shape().with(0, all - count));
  for (Index row = 0; row < all; ++row) {
    const Index taken = row * count / all;
    const bool is_taken = (row + 1) * count / all > taken;
    (is_taken ? some.slice(taken, taken + 1) : others.slice(row - taken, row - taken + 1))
        .assign(ids.slice(row, row + 1));
  }
  return {some, others};
}

/// Whole sequences, as many at a time as an untaped call takes.
HX_COLD std::vector<HostIds> pieces_of(const HostIds& ids) {
  std::vector<HostIds> pieces;
  if (ids.size() == 0) return pieces;
  const Index each = ceil_div(inference_tile, ids.shape()[1]);
  for (Index row = 0; row < ids.shape()[0]; row += each)
    pieces.push_back(ids.slice(row, std::min(row + each, ids.shape()[0])));
  return pieces;
}

HX_COLD void require_text(const char* who, const HostIds& ids, const DecoderOptions& model) {
  require(ids.shape().rank() == 2 && ids.size() > 0, who, ": the ids have shape ", ids.shape(),
          ", but must be [sequences, time] and not empty");
  check_prompt(ids.span(), model.vocab_size, who);
}

}  // namespace detail

/// Sequences to fit on, and others on which the whole model is measured. Either may be empty.
struct WalkText {
  static constexpr Index held_out_every = 24;
  static constexpr Index most_held_out = 32768;  // tokens
  static constexpr Index least_tokens = 128;

  HostIds training{};
  HostIds held_out{};
  HostIds openings{};  // more to fit on, as [sequences, 1]

  /// How many sequences `split` holds out of ids of this shape.
  HX_COLD static Index held_out_count(const Shape& ids) {
    require(ids.rank() == 2 && ids[0] > 1 && ids[1] > 1 && ids.size() >= least_tokens,
            "the ids have shape ", ids,
            ", but must be [sequences, time], with at least two sequences of two tokens, and ",
            least_tokens, " tokens in all");
    return std::min(detail::ceil_div(ids[0], held_out_every),
                    detail::ceil_div(most_held_out, ids[1]));
  }

  /// Holds out sequences that lie evenly over the text.
  template <class B>
  static WalkText split(const Tensor<B, std::int32_t>& ids) {
    const Index count = held_out_count(ids.shape());
    const auto [some, others] = detail::spread_sample(copy_to<EigenCpu>(ids), count);
    return {others, some};
  }

  /// A model turns a text's first token into the huge state that its attention rests on. A student
  /// that starts from nothing has to learn that, and long sequences have few first tokens. So this
  /// makes one token in 64 a text of its own too, unless all sequences open with the same one.
  HX_COLD void add_openings() {
    constexpr Index every = 64;
    const Index time = training.shape()[1];
    const std::int32_t* ids = training.data();
    bool differ = false;
    for (Index at = 0; at < training.size(); at += time) differ = differ || ids[at] != ids[0];
    if (!differ || time <= every) return;
    openings = HostIds({training.size() / every, 1});
    for (Index at = every / 2; std::int32_t& id : openings.mutable_span())
      id = ids[std::exchange(at, at + every)];
  }

  /// Training sequences that lie evenly over the text, with about so many tokens.
  HostIds sample(Index tokens) const {
    return detail::spread_sample(training, detail::ceil_div(tokens, training.shape()[1])).first;
  }
};

}  // namespace hyperexpert
