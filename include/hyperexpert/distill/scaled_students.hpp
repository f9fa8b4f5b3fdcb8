#pragma once

// The two students that distill trains.

#include "hyperexpert/nn/gemma_hyper_expert.hpp"
#include "hyperexpert/train/student.hpp"

namespace hyperexpert {

/// A GemmaHyperExpert as a ScaledStudent. Its files are the expert's.
template <class B, class T>
struct ScaledExpert : Layer<ScaledExpert<B, T>, B, T> {
  static constexpr std::size_t tape_nodes = GemmaHyperExpert<B, T>::tape_nodes;
  GemmaHyperExpert<B, T> expert;

  ScaledExpert(const GemmaHyperExpertOptions& options, Rng& rng) : expert(options, rng) {}
  auto forward(Recorder<B>& tape, const Variable<B, T>& x) const { return expert.forward(tape, x); }
  void visit(auto&& member) const { expert.visit(member); }
  Metadata metadata() const { return expert.metadata(); }

  Variable<B, T> change(Recorder<B>& tape, const Batch<B, T>& batch) const {
    if (expert.options().chunk == 1) return expert.change(tape, batch.x);
    const Index chunks = batch.summary.shape()[0];
    require(batch.summary.size() > 0, "a chunked expert needs batches with its `chunk`");
    const Shape cut{chunks, batch.x.shape()[0] / chunks, batch.x.shape().width()};
    return expert.change(tape, batch.x.reshape(cut), batch.summary).reshape(batch.x.shape());
  }

  void fold(const Scaling& scaling) const {
    if (expert.input_scale) {
      scaling.fold_input(*expert.input_scale);
    } else {
      scaling.fold_input(expert.enc.weight.value());
      scaling.fold_input(expert.b_fc.weight.value());
      // g_u is [r, d, c] in the reference form, and [r, c, d] in the gated one.
      const bool gated = expert.form() == GeneratorForm::gated;
      scaling.fold_input(expert.g_u.weight.value(), gated ? 1 : expert.options().c);
    }
    scaling.fold_output(expert.g_v);
    scaling.fold_output(expert.b_proj);
  }
};

/// The baseline y = x + b_proj(gelu(b_fc(x))). It is stored as an expert whose generators have size
/// 1 and stay zero, so that whatever splices an expert takes its files too.
template <class B, class T>
struct DenseMlp : ScaledExpert<B, T> {
  DenseMlp(Index d, Index b, bool normalize, Rng& rng)
      : ScaledExpert<B, T>({d, 1, 1, b, normalize}, rng) {
    detail::scale_weights(this->expert.g_u.weight.value(), 0);
  }

  Variable<B, T> change(Recorder<B>& tape, const Batch<B, T>& batch) const {
    return this->expert.base(tape, batch.x);
  }
};

}  // namespace hyperexpert
