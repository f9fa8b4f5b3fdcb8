#pragma once

// A Decoder's inference token by token.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "hyperexpert/models/generation.hpp"
#include "hyperexpert/models/layer_stack.hpp"
#include "hyperexpert/ops/soft_cap.hpp"

namespace hyperexpert {

template <class B, class T>
class Decoder;

namespace detail {

/// The capped logits of `rows` rows of what the head reads.
template <class B, class T>
void write_logits(const Decoder<B, T>& model, const T* x, Index rows, T* logits) {
  const auto& options = model.options();
  Recorder<B>& tape = inference_recorder<B>();
  const Scope<B> scratch(tape);
  const LinearProducts<T> products{rows, options.n_embd, options.vocab_size, x,
                                   tape.use(model.head()).weights()};
  multiply_matrices<B>(products.forward(logits));
  if (options.logit_cap == 0) return;
  const auto cap = static_cast<Wide<T>>(options.logit_cap);
  for_each_element<B>(rows * options.vocab_size, SoftCap<T>{logits, logits, cap});
}

/// Of `time` tokens from token `first` on, in sequences that each start with some filler. Every
/// token of that is an example of its own, which no other sees.
template <class B>
Positions<B> positions_after(Recorder<B>& tape, std::span<const Index> padding, Index first,
                             Index time) {
  if (padding.empty()) return {};
  const auto positions = output<std::int32_t>(tape, {std::ssize(padding), time});
  const auto listed = host_workspace<std::int32_t>(tape, positions.size());
  auto next = listed.begin();
  for (const Index filler : padding) {
    for (Index t = first; t < first + time; ++t)
      *next++ = static_cast<std::int32_t>(std::max<Index>(t - filler, 0));
  }
  B::upload(positions.mutable_data(), listed.data(), listed.size_bytes());
  return positions;
}

template <class B, class T>
const std::vector<T>& next_logits(const Decoder<B, T>& model, std::span<const std::int32_t> tokens,
                                  Decoded<B, T>& past, Index sequences) {
  const auto& options = model.options();
  check_prompt(tokens, options.vocab_size);
  require(sequences > 0 && std::ssize(tokens) % sequences == 0, "Decoder: ", tokens.size(),
          " tokens do not make ", sequences, " sequences of one length");
  past.layers.resize(model.layers.size());
  const Index first = past.layers.empty() ? 0 : past.layers.front().attention.length();
  require(past.holds(first),
          "Decoder: an error or another model has left the cache unfinished; clear it");

  Recorder<B>& tape = inference_recorder<B>();
  const Scope<B> scratch(tape);
  const Index time = std::ssize(tokens) / sequences;
  const auto ids = output<std::int32_t>(tape, {sequences, time});
  B::upload(ids.mutable_data(), tokens.data(), tokens.size_bytes());
  const LayerStack<B, T> stack{model.layers, positions_after(tape, past.padding, first, time),
                               past.layers.data()};
  const Variable<B, T> h = stack(tape, model.embed(tape, ids));
  if (sequences == 1) past.text.insert(past.text.end(), tokens.begin(), tokens.end());

  const Index d = options.n_embd;
  const auto last = output<T>(tape, {sequences, d});
  for_each_cell<B>(sequences, d,
                   CopySequences<T>{last.mutable_data(), d, h.data() + (time - 1) * d, time * d});
  T* logits = workspace<T>(tape, sequences * options.vocab_size);
  write_logits(model, model.finish(tape, last).data(), sequences, logits);
  return past.fetch_logits(logits, sequences * options.vocab_size);
}

/// Shorter prompts get filler in front, so that all end together.
template <class B, class T>
std::vector<std::vector<std::int32_t>> generate_batch(const Decoder<B, T>& model,
                                                      std::vector<std::vector<std::int32_t>> texts,
                                                      const GenerateOptions& options, Rng& rng,
                                                      std::span<const Index> end_ids) {
  std::size_t longest = 0;
  for (std::size_t i = 0; i < texts.size(); ++i) {
    check_prompt(texts[i], model.options().vocab_size,
                 concat("generate_batch, prompt ", i).c_str());
    longest = std::max(longest, texts[i].size());
  }
  Decoded<B, T> past;
  std::vector<std::int32_t> rows;
  for (const auto& text : texts) {
    past.padding.push_back(static_cast<Index>(longest - text.size()));
    rows.insert(rows.end(), longest - text.size(), text.front());
    rows.insert(rows.end(), text.begin(), text.end());
  }
  extend(texts, rows, options, rng, end_ids,
         [&](std::span<const std::int32_t> unseen) -> const std::vector<T>& {
           return next_logits(model, unseen, past, std::ssize(texts));
         });
  return texts;
}

}  // namespace detail
}  // namespace hyperexpert
