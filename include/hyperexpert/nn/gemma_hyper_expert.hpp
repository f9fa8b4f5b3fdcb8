#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "hyperexpert/nn/expert_cache.hpp"
#include "hyperexpert/nn/generator.hpp"
#include "hyperexpert/ops/chunked_expert.hpp"
#include "hyperexpert/ops/rms_norm.hpp"

namespace hyperexpert {

struct GemmaHyperExpertOptions {
  Index d = 0;  // the model's width
  Index c = 0;  // the width of the code that the generators read
  Index r = 0;  // the rank of the generated expert
  Index b = 0;  // the base's hidden width; with 0, only its output bias is left
  /// Both branches read u / √(mean(u²) + 1e-5) with u = x ⊙ input_scale; the residual carries x.
  bool normalize = false;
  /// Above 1, x is [..., time, d], and chunks of up to this many tokens share one U and V.
  Index chunk = 1;
  /// The ids of tokens that end a chunk early, such as a full stop's.
  std::vector<std::int32_t> boundaries{};
  GeneratorForm form = GeneratorForm::reference;
  /// In the gated form, a token uses only this many of its largest codes. 0 is all of them.
  Index top_k = 0;

  bool operator==(const GemmaHyperExpertOptions&) const = default;
};

namespace detail {

/// The name of the tensor that marks a chunked expert's file, such as chunk_16_after_8_13. With
/// the rule in the name, any strict loader refuses weights that were trained for other chunks.
inline std::string chunk_key(const GemmaHyperExpertOptions& options) {
  std::string key = concat("chunk_", options.chunk, options.boundaries.empty() ? "" : "_after");
  for (const std::int32_t id : options.boundaries) key += concat("_", id);
  return key;
}

/// expert_params, in a type that cannot overflow.
inline double approximate_params(const GemmaHyperExpertOptions& sizes) {
  const auto real = [](Index size) { return static_cast<double>(size); };
  const double d = real(sizes.d);
  const double c = real(sizes.c);
  return (d + 1) * (c + real(sizes.b)) + d * (2 * real(sizes.r) * c + real(sizes.b) + 1);
}

}  // namespace detail

/// The parameters of a GemmaHyperExpert: encoder, two generators and base.
constexpr Index expert_params(Index d, Index c, Index r, Index b) {
  return (d + 1) * c + 2 * r * d * c + (d + 1) * b + (b + 1) * d;
}

/// Those of them that one token reads.
inline Index params_per_token(const GemmaHyperExpertOptions& sizes) {
  const Index unused = sizes.top_k > 0 ? sizes.c - sizes.top_k : 0;
  return expert_params(sizes.d, sizes.c, sizes.r, sizes.b) - 2 * sizes.r * sizes.d * unused;
}

/// Stands in for a transformer's feed-forward or MoE block, residual included. For x[..., d]:
///
///   z = gelu(enc(x)),  U = g_u(z) as [r, d],  V = g_v(z) as [d, r]
///   y = x + b_proj(gelu(b_fc(x))) + V gelu(U x)
///
/// In the gated form the last term is Σₖ z[k] Vₖ Uₖ x, where each code has a Uₖ [r, d] and a
/// Vₖ [d, r] of its own, and `top_k` leaves out all but the largest z[k].
///
/// GELU is the tanh form. g_v and b_proj start at zero, so a fresh expert returns its input.
///
/// With `chunk`, enc reads a chunk's summary in place of x: the mean of the chunk's first token and
/// of those since the first token of the chunk before.
template <class B, class T>
class GemmaHyperExpert : public Layer<GemmaHyperExpert<B, T>, B, T>, public Generator<B, T> {
  static_assert(detail::check_layer_types<B, T>());

  using Value = Variable<B, T>;
  using Ids = std::span<const std::int32_t>;
  GemmaHyperExpertOptions options_;
  std::string chunk_key_;
  std::optional<Tensor<B, T>> chunk_mark_;

 public:
  using Options = GemmaHyperExpertOptions;
  static constexpr std::size_t tape_nodes = 11;
  static constexpr double normalize_eps = 1e-5;

  Linear<B, T> b_fc;
  Linear<B, T> b_proj;
  std::optional<Tensor<B, T>> input_scale;  // [d], not trained; only with `normalize`

  HX_COLD GemmaHyperExpert(const Options& options, detail::FirstWeights rng)
      : Generator<B, T>(checked(options), rng),
        options_(with_sorted_boundaries(options)),
        chunk_key_(detail::chunk_key(options_)),
        b_fc(rng.draw<B, T>({options.b, options.d}, detail::initial_deviation),
             zeros<B, T>({options.b})),
        b_proj(zeros<B, T>({options.d, options.b}), zeros<B, T>({options.d})) {
    if (options.normalize) input_scale = full<B, T>({options.d}, 1);
    if (options.chunk > 1) chunk_mark_ = full<B, T>({1}, 1);
  }

  const Options& options() const { return options_; }

  /// From now on a token uses this many codes, or all with 0. Files record it.
  void set_top_k(Index top_k) {
    Generator<B, T>::set_top_k(top_k);
    options_.top_k = top_k;
  }

  /// Only `boundaries` need `ids`, one for each token, on the host. With `past`, x is the next
  /// tokens of that one sequence.
  Value forward(Recorder<B>& tape, const Value& x, Ids ids = {},
                ExpertCache<B, T>* past = nullptr) const {
    return branches(tape, x, x, ids, past);
  }

  /// Inference on the next tokens x[..., d] of the cache's sequence.
  Tensor<B, T> decode(const Tensor<B, T>& x, ExpertCache<B, T>& cache, Ids ids = {}) const {
    return detail::untaped(
        x, [&](auto& tape, const Value& in) { return forward(tape, in, ids, &cache); });
  }

  /// y − x, without the rounding that adding x and taking it away again would bring.
  template <Operand X>
  Value change(Recorder<B>& tape, const X& x) const {
    return branches(tape, tape.use(x), {}, {}, nullptr);
  }

  /// The same for chunks x[chunks, time, d] out of their sequences, with summaries [chunks, d].
  template <Operand X, Operand S>
  Value change(Recorder<B>& tape, const X& x, const S& summaries) const {
    const Shape& shape = x.shape();
    require(options_.form == GeneratorForm::reference,
            "GemmaHyperExpert: the gated form has no chunks");
    require(shape.rank() == 3 && shape[1] > 0 && summaries.shape() == Shape{shape[0], options_.d},
            "GemmaHyperExpert: the chunks have shape ", shape, " and their summaries ",
            summaries.shape(), ", but they must be [chunks, time, d] and [chunks, d]");
    detail::ChunkPlace place;
    const detail::Chunks chunks =
        detail::cut_chunks(tape, shape.rows(), shape[1], shape[1], {}, nullptr, place);
    const Value u = branch_input(tape, tape.use(x));
    return by_chunk(tape, u, dense(tape, u, {}), chunks, tape.use(summaries), nullptr);
  }

  /// The dense branch alone: b_proj(gelu(b_fc(x))).
  template <Operand X>
  Value base(Recorder<B>& tape, const X& x) const {
    return dense(tape, branch_input(tape, tape.use(x)), {});
  }

  Tensor<B, T> base(const Tensor<B, T>& x) const {
    check_input(x.shape());
    return detail::infer_by_token(x,
                                  [&](auto& tape, const Value& part) { return base(tape, part); });
  }

  /// Each token's codes z[..., c], with zeros for those that `top_k` leaves out.
  Tensor<B, T> chosen_codes(const Tensor<B, T>& x) const {
    check_input(x.shape());
    require(options_.chunk == 1, "GemmaHyperExpert: with chunks, a token has no codes of its own");
    return detail::infer_by_token(x, [&](Recorder<B>& tape, const Value& part) {
      const Value z = this->codes(tape, branch_input(tape, part));
      return options_.top_k > 0 ? keep_top_k(tape, z, options_.top_k) : z;
    });
  }

  Tensor<B, T> infer(const Tensor<B, T>& x) const {
    check_input(x.shape());
    const auto run = [&](Recorder<B>& tape, const Value& part) { return forward(tape, part); };
    return options_.chunk == 1 ? detail::infer_by_token(x, run) : detail::infer_by_sequence(x, run);
  }

  void visit(auto&& member) const {
    Generator<B, T>::visit(member);
    member("b_fc", b_fc);
    member("b_proj", b_proj);
    member("input_scale", input_scale);
    member(chunk_key_, chunk_mark_);
  }

  Metadata metadata() const {
    Metadata all{{"d", std::to_string(options_.d)},
                 {"c", std::to_string(options_.c)},
                 {"r", std::to_string(options_.r)},
                 {"b", std::to_string(options_.b)}};
    if (options_.form == GeneratorForm::gated) all["form"] = to_string(options_.form);
    if (options_.top_k > 0) all["top_k"] = std::to_string(options_.top_k);
    return all;
  }

 private:
  HX_COLD static GeneratorOptions checked(const Options& options) {
    constexpr const char* name = "GemmaHyperExpert";
    detail::require_positive(name, "d", options.d);
    detail::require_positive(name, "c", options.c);
    detail::require_positive(name, "r", options.r);
    require(options.b >= 0, name, ": b must be at least 0, but is ", options.b);
    detail::require_positive(name, "chunk", options.chunk);
    detail::require_memory<B>(name, detail::approximate_params(options) * sizeof(T));
    detail::check_top_k(name, options.form, options.c, options.top_k);
    require(options.chunk == 1 || options.form == GeneratorForm::reference, name, ": chunk is ",
            options.chunk,
            ", but the gated form has no chunks: it never forms a U and a V that "
            "tokens could share; use top_k to read fewer weights");
    require(options.boundaries.empty() || options.chunk > 1,
            "GemmaHyperExpert: boundaries need a chunk above 1; for chunks that only they end, "
            "set it to the longest sequence");
    for (const std::int32_t id : options.boundaries)
      require(id >= 0, "GemmaHyperExpert: the boundary id ", id, " is negative");
    return {options.d, options.c, options.r, options.form, options.top_k};
  }

  HX_COLD static Options with_sorted_boundaries(Options options) {
    auto& ids = options.boundaries;
    std::sort(ids.begin(), ids.end());
    ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
    return options;
  }

  void check_input(const Shape& shape) const {
    detail::require_width("GemmaHyperExpert", shape, options_.d);
  }

  Value branch_input(Recorder<B>& tape, const Value& x) const {
    check_input(x.shape());
    if (!input_scale) return x;
    return detail::normalize_rows<detail::NormWeight::before>(tape, x, tape.use(*input_scale),
                                                              normalize_eps);
  }

  Value dense(Recorder<B>& tape, const Value& u, const Value& residual) const {
    return b_proj.forward(tape, gelu_tanh(tape, b_fc(tape, u)), residual);
  }

  Value branches(Recorder<B>& tape, const Value& x, const Value& residual, Ids ids,
                 ExpertCache<B, T>* past) const {
    const Value u = branch_input(tape, x);
    const Value rest = dense(tape, u, residual);
    if (options_.chunk == 1) return this->generated(tape, u, rest);
    const Index rows = x.shape().rows();
    require(options_.boundaries.empty() || std::ssize(ids) == rows,
            "GemmaHyperExpert: its boundaries need an id for each of the ", rows,
            " tokens, but there are ", ids.size(), "; pass them to forward or decode");
    detail::ChunkPlace start;
    if (past) past->fit(options_.d, options_.r);
    if (past && (past->place_.open || past->place_.waiting > 0))
      tape.refuse_backward("a chunked expert read earlier tokens from an ExpertCache");
    const detail::Chunks chunks = detail::cut_chunks(
        tape, rows, past || x.shape().rank() < 2 ? rows : x.shape()[-2], options_.chunk,
        options_.boundaries, ids.data(), past ? past->place_ : start);
    const Value summaries =
        detail::summarize(tape, x, chunks, past ? past->summary_.mutable_data() : nullptr);
    return by_chunk(tape, u, rest, chunks, summaries,
                    past ? past->matrices_.mutable_data() : nullptr);
  }

  Value by_chunk(Recorder<B>& tape, const Value& u, const Value& rest, const detail::Chunks& chunks,
                 const Value& summaries, T* held) const {
    const Value z = this->codes(tape, branch_input(tape, summaries));
    const Value down = this->g_u(tape, z);
    return detail::chunked_expert(tape, u, chunks, down, this->g_v(tape, z), rest, held);
  }
};

}  // namespace hyperexpert
