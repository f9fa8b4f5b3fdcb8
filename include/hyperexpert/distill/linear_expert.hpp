#pragma once

#include "hyperexpert/nn/gemma_hyper_expert.hpp"
#include "hyperexpert/train/linear_map.hpp"

namespace hyperexpert::detail {

/// The same map as an expert with b = 2 d, because gelu(a) − gelu(−a) = a.
template <class B>
GemmaHyperExpert<EigenCpu, float> as_expert(const LinearMap<B>& map) {
  const Index d = map.input().size();
  Rng rng;
  GemmaHyperExpert<EigenCpu, float> expert({.d = d, .c = 1, .r = 1, .b = 2 * d}, rng);
  const auto cells = [](Tensor<EigenCpu, float> tensor) { return as_mutable_eigen(tensor); };
  const RowMajorMatrix<float> in = map.input().matrix().asDiagonal();
  const RowMajorMatrix<float> out = map.weights().topRows(d).transpose();
  cells(expert.b_fc.weight.value()) << in, -in;
  cells(expert.b_fc.bias->value()) << -map.center().matrix(), map.center().matrix();
  cells(expert.b_proj.weight.value()) << out, -out;
  cells(expert.b_proj.bias->value()) = map.weights().row(d);
  return expert;
}

}  // namespace hyperexpert::detail
