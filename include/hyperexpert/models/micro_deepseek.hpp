#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/models/generation.hpp"
#include "hyperexpert/models/micro_deepseek_options.hpp"
#include "hyperexpert/models/prediction.hpp"
#include "hyperexpert/nn/embedding.hpp"
#include "hyperexpert/nn/moe_block.hpp"
#include "hyperexpert/ops/cross_entropy.hpp"

namespace hyperexpert {

/// A small MoE language model over ids [batch, time]. Its head is its token embedding.
template <class B, class T>
class MicroDeepSeek : detail::MoveOnly {
  static_assert(detail::check_layer_types<B, T>());

  using Value = Variable<B, T>;
  using Ids = Tensor<B, std::int32_t>;
  using Tokens = std::span<const std::int32_t>;
  MicroDeepSeekOptions options_;

 public:
  using Options = MicroDeepSeekOptions;

  /// For up to this many layers, the loss included.
  static constexpr std::size_t tape_nodes(Index layers) {
    return 7 + static_cast<std::size_t>(layers) * (MoEBlock<B, T>::tape_nodes + 1);
  }

  Embedding<B, T> wte;
  Embedding<B, T> wpe;
  std::vector<MoEBlock<B, T>> blocks;
  RMSNorm<B, T> ln_f;

  MicroDeepSeek(const Options& options, Rng& rng)
      : options_(checked(options)),
        wte({options.vocab_size, options.n_embd}, rng),
        wpe({options.block_size, options.n_embd}, rng),
        ln_f({.dim = options.n_embd}) {
    const MoEBlockOptions block{options.n_embd,
                                options.n_head,
                                options.block_size,
                                options.dropout,
                                options.num_experts,
                                options.top_k,
                                options.detach_routing_weights,
                                options.routing,
                                options.experts};
    blocks.emplace_back(block, rng);
    detail::require_memory<B>(name, static_cast<double>(options.n_layer) *
                                        static_cast<double>(blocks[0].footprint()) * sizeof(T));
    while (std::ssize(blocks) < options.n_layer) blocks.emplace_back(block, rng);
  }

  const Options& options() const { return options_; }

  /// Training, on a tape.
  Prediction<B, T> operator()(Recorder<B>& tape, const Ids& ids) const {
    check_ids(ids.shape());
    tape.require_room(name, tape_nodes(options_.n_layer));
    Prediction<B, T> out;
    out.loads.reserve(blocks.size());
    const auto text = ids_for_boundaries(tape, ids);
    Value x = embed(tape, tape.use(ids), 0);
    for (const auto& block : blocks) {
      Routed<B, T> routed = block.forward(tape, x, text);
      x = routed.output;
      out.router_loss =
          out.loads.empty() ? routed.router_loss : add(tape, out.router_loss, routed.router_loss);
      out.loads.push_back(std::move(routed.loads));
    }
    out.logits = head(tape, x);
    return out;
  }

  /// targets[batch, time] are the next tokens, or `ignore_index`.
  Prediction<B, T> operator()(Recorder<B>& tape, const Ids& ids, const Ids& targets) const {
    check_targets(ids, targets);
    Prediction<B, T> out = (*this)(tape, ids);
    out.cross_entropy = cross_entropy(tape, out.logits, targets);
    out.loss = add(tape, out.cross_entropy, out.router_loss);
    return out;
  }

  /// Inference, a few sequences at a time. The router loss is the mean over those tiles.
  Prediction<B, T, Tensor> operator()(const Ids& ids) const {
    check_ids(ids.shape());
    Prediction<B, T, Tensor> out;
    double router_loss = 0;
    out.logits = detail::infer_tiled(ids, ids.shape()[1], [&](Recorder<B>& tape, const auto& part) {
      const Prediction<B, T> tile = (*this)(tape, part.to_tensor());
      router_loss += tile.router_loss.item() * static_cast<double>(part.size());
      add_loads(out.loads, tile.loads);
      return tile.logits;
    });
    out.router_loss =
        full<B, Wide<T>>({}, router_loss / static_cast<double>(std::max<Index>(ids.size(), 1)));
    return out;
  }

  Prediction<B, T, Tensor> operator()(const Ids& ids, const Ids& targets) const {
    check_targets(ids, targets);
    Prediction<B, T, Tensor> out = (*this)(ids);
    Recorder<B>& tape = detail::inference_recorder<B>();
    const detail::Scope<B> scratch(tape);
    out.cross_entropy = cross_entropy(tape, out.logits, targets).to_tensor();
    out.loss = add(tape, out.cross_entropy, out.router_loss).to_tensor();
    return out;
  }

  /// Adds the tokens to the cache's sequence, and returns the logits of the next one, which the
  /// cache owns. Past `block_size` tokens, the model sees the last `block_size`.
  const std::vector<T>& next_logits(std::span<const std::int32_t> tokens,
                                    KvCache<B, T>& cache) const {
    detail::check_prompt(tokens, options_.vocab_size);
    auto& past = decoded(cache);
    past.layers.resize(blocks.size());
    // Positions are absolute, so once the window slides every key changes, and all are computed
    // again. So are they after a call that threw.
    Index first = std::ssize(past.text);
    past.text.insert(past.text.end(), tokens.begin(), tokens.end());
    const Index window = std::min<Index>(std::ssize(past.text), options_.block_size);
    if (window < std::ssize(past.text) || !past.holds(first)) first = 0;
    for (auto& layer : past.layers)
      if (first == 0) layer.clear();

    Recorder<B>& tape = detail::inference_recorder<B>();
    const detail::Scope<B> scratch(tape);
    const auto text = Tokens(past.text).last(static_cast<std::size_t>(window - first));
    const auto ids = output<std::int32_t>(tape, {std::ssize(text)});
    B::upload(ids.mutable_data(), text.data(), text.size_bytes());
    Value x = embed(tape, ids, first);
    for (std::size_t layer = 0; layer < blocks.size(); ++layer) {
      x = blocks[layer].forward(tape, x, text, &past.layers[layer]).output;
    }
    const Value last = output<T>(tape, {options_.n_embd});
    B::copy(last.mutable_data(), x.data() + x.size() - last.size(),
            detail::bytes_of<T>(last.size()));
    return past.fetch_logits(head(tape, last).data(), options_.vocab_size);
  }

  /// The prompt, and then the new tokens.
  std::vector<std::int32_t> generate(const std::vector<std::int32_t>& prompt,
                                     const GenerateOptions& options, Rng& rng) const {
    KvCache<B, T> cache;
    return generate(prompt, options, rng, cache);
  }

  /// The same. If the prompt starts with all that the cache holds, that is not computed again.
  std::vector<std::int32_t> generate(const std::vector<std::int32_t>& prompt,
                                     const GenerateOptions& options, Rng& rng,
                                     KvCache<B, T>& cache) const {
    return detail::generate(*this, prompt, options, rng, cache, false);
  }

  /// X and Y of every layer, in order.
  std::vector<BlockActivations<B, T>> capture(const Ids& ids) const {
    check_ids(ids.shape());
    Recorder<B>& tape = detail::inference_recorder<B>();
    std::vector<BlockActivations<B, T>> layers;
    for (const auto& block : blocks) {
      const detail::Scope<B> scratch(tape);
      const auto text = ids_for_boundaries(tape, ids);
      const Value x = block.attend(
          tape, layers.empty() ? embed(tape, tape.use(ids), 0) : tape.use(layers.back().y));
      layers.push_back({x.to_tensor(), block.feed_forward(tape, x, text).output.to_tensor()});
    }
    return layers;
  }

  /// Replaces a layer's feed-forward half, and frees it. Make optimizers after this, not before.
  void splice(Index layer, GemmaHyperExpert<B, T> expert) {
    require(layer >= 0 && layer < options_.n_layer, "splice: there is no layer ", layer,
            "; the model has layers 0 to ", options_.n_layer - 1);
    detail::require_made_for(expert, layer);
    for (const std::int32_t id : expert.options().boundaries) {
      require(id < options_.vocab_size, "splice: the expert's boundary id ", id, " is outside [0, ",
              options_.vocab_size, ")");
    }
    blocks[static_cast<std::size_t>(layer)].splice(std::move(expert));
  }

  /// The number of parameters.
  Index footprint() const { return count_parameters(*this); }

  /// The same without the experts that a token is not routed to.
  Index footprint_per_token() const {
    Index count = footprint();
    for (const auto& block : blocks) count -= block.footprint() - block.footprint_per_token();
    return count;
  }

  void visit(auto&& member) const {
    member("wte", wte);
    member("wpe", wpe);
    member("blocks", blocks);
    member("ln_f", ln_f);
    member("lm_head.weight", detail::Tied<B, T>{wte.weight});
  }

  Metadata metadata() const { return detail::to_metadata(options_); }

  /// What a file adds, so that a half that was removed differs from one that was lost.
  Metadata file_metadata() const {
    std::string kept;
    for (const auto& block : blocks) kept += block.moe || block.expert ? '1' : '0';
    return {{"has_feed_forward", kept}};
  }

 private:
  static constexpr const char* name = "MicroDeepSeek";

  static Options checked(const Options& options) {
    detail::require_positive(name, "vocab_size", options.vocab_size);
    detail::require_positive(name, "block_size", options.block_size);
    detail::require_positive(name, "n_layer", options.n_layer);
    detail::require_positive(name, "n_embd", options.n_embd);
    return options;
  }

  void check_ids(const Shape& shape) const {
    require(shape.rank() == 2, name, ": the ids have shape ", shape, ", but must be [batch, time]");
    detail::require_window(name, shape[1], options_.block_size);
  }

  static void check_targets(const Ids& ids, const Ids& targets) {
    require(targets.shape() == ids.shape(), name, ": the ids have shape ", ids.shape(),
            ", but the targets ", targets.shape());
  }

  /// The ids on the host or, since a GPU would have to wait for them, none if no layer asks.
  std::span<const std::int32_t> ids_for_boundaries(Recorder<B>& tape, const Ids& ids) const {
    const bool wanted = std::any_of(blocks.begin(), blocks.end(), [](const auto& block) {
      return block.expert && !block.expert->options().boundaries.empty();
    });
    if (!wanted) return {};
    const auto text = host_workspace<std::int32_t>(tape, ids.size());
    B::download(text.data(), ids.data(), ids.bytes());
    return text;
  }

  static void add_loads(std::vector<std::vector<Index>>& totals,
                        const std::vector<std::vector<Index>>& loads) {
    totals.resize(loads.size());
    for (std::size_t layer = 0; layer < loads.size(); ++layer) {
      totals[layer].resize(loads[layer].size());
      for (std::size_t e = 0; e < loads[layer].size(); ++e) totals[layer][e] += loads[layer][e];
    }
  }

  Value embed(Recorder<B>& tape, const Variable<B, std::int32_t>& ids, Index first_position) const {
    const Value tokens = wte(tape, ids);
    return add(tape, tokens,
               wpe(tape, detail::positions(tape, first_position, ids.shape().width())));
  }

  Value head(Recorder<B>& tape, const Value& x) const {
    return linear(tape, ln_f(tape, x), wte.weight);
  }
};

}  // namespace hyperexpert
