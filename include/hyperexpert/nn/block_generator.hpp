#pragma once

#include <string>
#include <utility>

#include "hyperexpert/nn/block_form.hpp"
#include "hyperexpert/nn/generator.hpp"
#include "hyperexpert/ops/rms_norm.hpp"

namespace hyperexpert::detail {

/// A HyperBlock's generator, which reads u / √(mean(u²) + 1e-5). Its tensors' names give its form
/// and its `top_k`.
template <class B, class T>
class BlockGenerator : public Generator<B, T> {
 public:
  BlockGenerator(BlockTensors<B, T>& tensors, Index d)
      : Generator<B, T>(from(tensors, d)), ones_(full<B, T>({d}, 1)) {}

  Variable<B, T> added_to(Recorder<B>& tape, const Variable<B, T>& rest,
                          const Variable<B, T>& u) const {
    return this->generated(tape, rms_norm(tape, u, ones_), rest);
  }

 private:
  HX_COLD static Generator<B, T> from(BlockTensors<B, T>& tensors, Index d) {
    const bool gated = tensors.has(name_of_g_u(GeneratorForm::gated));
    const GeneratorForm form = gated ? GeneratorForm::gated : GeneratorForm::reference;
    const Index c = require_positive("HyperBlock", "the rows of enc", tensors.outputs("enc"));
    const Index rows = round_up(tensors.outputs(name_of_g_u(form)), gated ? c : d);
    const std::string mark = tensors.name_starting_with(top_k_prefix);
    const Index top_k = tensors.take(mark, {1}) ? top_k_in(mark) : 0;
    return {tensors.linear("enc", c, d), tensors.linear(name_of_g_u(form), rows, gated ? d : c),
            tensors.linear(name_of_g_v(form), rows, gated ? d : c), form, top_k};
  }

  Tensor<B, T> ones_;
};

}  // namespace hyperexpert::detail
