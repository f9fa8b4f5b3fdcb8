#pragma once

// The kernels that stand in for PyTorch's while a model runs on a CPU.

#include <nanobind/stl/array.h>

#include "layer.hpp"

namespace bindings {

using Matrix = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;

inline hx::Factor<float> factor_of(const Matrix& matrix) {
  if (matrix.stride(1) == 1 || matrix.shape(1) <= 1)
    return hx::matrix(matrix.data(), matrix.stride(0));
  hx::require(matrix.stride(0) == 1 || matrix.shape(0) <= 1,
              "multiply: a factor is neither row-major nor column-major");
  return hx::transposed(matrix.data(), matrix.stride(1));
}

inline void multiply(const Matrix& a, const Matrix& b, const std::optional<Array>& bias,
                     const Array& out) {
  const auto m = static_cast<Index>(a.shape(0));
  const auto k = static_cast<Index>(a.shape(1));
  const auto n = static_cast<Index>(b.shape(1));
  hx::require(a.shape(1) == b.shape(0) && out.size() == a.shape(0) * b.shape(1) &&
                  (!bias || bias->size() == b.shape(1)),
              "multiply: the sizes of [", m, ", ", k, "], [", b.shape(0), ", ", n,
              "], the bias and the result do not fit");
  hx::multiply_matrices<Cpu>(hx::Product<float>{m, n, k, factor_of(a), factor_of(b), out.data(), n,
                                                nullptr, bias ? bias->data() : nullptr});
}

/// Keys or values [sequences, time, heads, head width]. A cache has unused rows after a sequence's.
using Keys = nb::ndarray<const float, nb::ndim<4>, nb::device::cpu>;

inline Index spare_rows(const Keys& keys) {
  const auto size = [&](std::size_t axis) { return static_cast<Index>(keys.shape(axis)); };
  const auto lies = [&](std::size_t axis, Index apart) {
    return size(axis) == 1 || keys.stride(axis) == apart;
  };
  const Index row = size(2) * size(3);
  const Index room = size(0) > 1 && row > 0 ? keys.stride(0) / row : size(1);
  hx::require(row > 0 && room >= size(1) && lies(0, room * row) && lies(1, row) &&
                  lies(2, size(3)) && lies(3, 1),
              "attention: a sequence's keys and values must be contiguous");
  return room - size(1);
}

/// q and out are [sequences, time, heads, head width], and log_sum [sequences, heads, time].
inline hx::detail::Attention<float> attention_of(const Array& q, const Keys& k, const Keys& v,
                                                 const Array& out, const Array& log_sum,
                                                 double scale) {
  const auto shape_of = [](const Keys& keys) { return hx::Shape(std::span(keys.shape_ptr(), 4)); };
  const hx::Shape shape = view(q).shape();
  const hx::Shape keys = shape_of(k);
  const Index spare = spare_rows(k);
  hx::require(shape.rank() == 4 && shape.with(1, keys[1]).with(2, keys[2]) == keys &&
                  shape[1] <= keys[1] && shape[2] % keys[2] == 0 && shape_of(v) == keys &&
                  spare_rows(v) == spare && out.size() == q.size() &&
                  log_sum.size() * q.shape(3) == q.size(),
              "attention: the other arrays do not fit the queries, of shape ", shape);
  return {.batch = shape[0],
          .heads = shape[2],
          .head_dim = shape[3],
          .queries = shape[1],
          .keys = keys[1],
          .q = q.data(),
          .k = k.data(),
          .v = v.data(),
          .out = out.data(),
          .log_sum = log_sum.data(),
          .mask = {},
          .group = shape[2] / keys[2],
          .scale = scale,
          .spare_keys = spare};
}

inline void attention(const Array& q, const Keys& k, const Keys& v, const Array& out,
                      const Array& log_sum, double scale) {
  hx::run<Cpu>(attention_of(q, k, v, out, log_sum, scale));
}

/// Writes the gradients of q, k and v.
inline void attention_gradients(const Array& q, const Keys& k, const Keys& v, const Array& out,
                                const Array& log_sum, double scale, const Array& d_out,
                                const std::array<Array, 3>& gradients) {
  const auto forward = attention_of(q, k, v, out, log_sum, scale);
  const auto& [dq, dk, dv] = gradients;
  hx::require(forward.spare_keys == 0 && d_out.size() == q.size() && dq.size() == q.size() &&
                  dk.size() == k.size() && dv.size() == v.size(),
              "attention: the gradients do not fit the queries and keys");
  std::vector<float> scratch(log_sum.size());
  hx::run<Cpu>(hx::detail::AttentionGradient<float>{
      forward, d_out.data(), scratch.data(), {dq.data()}, {dk.data()}, {dv.data()}});
}

/// What the generated expert's two passes share: x [tokens, d], z [tokens, c], g_u and g_v
/// [r·d, c], and P [tokens, r, c] and (a, h) [2, tokens, r], which the forward pass writes.
inline hx::detail::GeneratedPasses<float> passes_of(const std::array<Array, 6>& arrays) {
  const auto& [x, z, g_u, g_v, p, hidden] = arrays;
  const hx::Shape kept = view(p).shape();
  hx::require(kept.rank() == 3 && x.ndim() == 2, "generated: x must be a matrix, and P a stack");
  const Index tokens = kept[0];
  const Index r = kept[1];
  const Index c = kept[2];
  const Index d = view(x).shape()[1];
  hx::require(view(x).shape()[0] == tokens && view(z).shape() == hx::Shape{tokens, c} &&
                  view(g_u).shape() == hx::Shape{r * d, c} && g_v.size() == g_u.size() &&
                  view(hidden).size() == 2 * tokens * r,
              "generated: x ", view(x).shape(), ", z ", view(z).shape(), ", g_u ",
              view(g_u).shape(), " and g_v ", view(g_v).shape(), " do not fit");
  return {tokens,     d,
          x.data(),   g_u.data(),
          g_v.data(), {r, c, z.data(), p.data(), hidden.data(), hidden.data() + tokens * r}};
}

/// Adds V gelu(U x) to `base`, into `out`.
inline void generated(const std::array<Array, 6>& arrays, const Array& base, const Array& out) {
  hx::require(base.size() == arrays[0].size() && out.size() == base.size(),
              "generated: the base and the result do not fit x");
  passes_of(arrays).forward(hx::detail::inference_recorder<Cpu>(), base.data(), out.data());
}

/// Writes those gradients of the first four arrays that are given.
inline void generated_gradients(const std::array<Array, 6>& arrays, const Array& d_out,
                                const std::array<std::optional<Array>, 4>& gradients) {
  hx::require(d_out.size() == arrays[0].size(), "generated: the gradient does not fit x");
  const auto sink = [&](std::size_t i) {
    const std::optional<Array>& to = gradients[i];
    hx::require(!to || to->size() == arrays[i].size(), "generated: gradient ", i, " does not fit");
    return hx::Sink<float>{to ? to->data() : nullptr};
  };
  passes_of(arrays).backward(hx::detail::inference_recorder<Cpu>(), d_out.data(),
                             {.g_v = sink(3), .z = sink(1), .g_u = sink(2), .x = sink(0)});
}

/// out = y − x, in one piece, so that each expert's weights are read once.
inline void block_change(const SharedBlock<Cpu>& shared, const Array& x, const Array& out) {
  hx::Recorder<Cpu>& tape = hx::detail::inference_recorder<Cpu>();
  const hx::Recorder<Cpu>::Scope scratch(tape);
  auto pass = shared.block.activate(tape, tape.use(view(x)));
  const auto result = shared.block.finish(tape, pass);
  view(out).assign(std::span(result.data(), static_cast<std::size_t>(result.size())));
}

/// Returns whether they were in use before.
inline bool use_bf16_products(bool wanted) {
  thread_local std::optional<hx::Bf16Products> scope;
  const bool before = hx::Bf16Products::active();
  scope.emplace(wanted);
  return before;
}

inline void bind_kernels(nb::module_& module) {
  using nb::arg;
  module.def("multiply", multiply, arg("a"), arg("b"), arg("bias").none(), arg("out").noconvert());
  module.def("attention", attention);
  module.def("attention_gradients", attention_gradients);
  module.def("generated", generated);
  module.def("generated_gradients", generated_gradients);
  module.def("use_bf16_products", use_bf16_products);
  module.def("instruction_set", [] { return std::string(hx::to_string(hx::cpu_isa())); });
  module.def("total_memory", Cpu::total_memory);
  nb::class_<SharedBlock<Cpu>>(module, "Block")
      .def(nb::init<nb::handle, ArraysOn<Cpu>>())
      .def("change", block_change, arg("x"), arg("out").noconvert());
}

}  // namespace bindings
