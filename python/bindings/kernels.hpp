#pragma once

// The kernels that stand in for PyTorch's while a teacher runs on a CPU.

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

/// Over [sequences, time, heads, head width]. log_sum is [sequences, heads, time].
inline hx::detail::Attention<float> attention_of(const Array& q, const Array& k, const Array& v,
                                                 const Array& out, const Array& log_sum) {
  const hx::Shape shape = view(q).shape();
  hx::require(shape.rank() == 4 && view(k).shape() == shape && view(v).shape() == shape &&
                  out.size() == q.size() && log_sum.size() * q.shape(3) == q.size(),
              "attention: the other arrays do not fit the queries, of shape ", shape);
  return {shape[0], shape[2], shape[3],   shape[1],       shape[1], q.data(),
          k.data(), v.data(), out.data(), log_sum.data(), {}};
}

inline void attention(const Array& q, const Array& k, const Array& v, const Array& out,
                      const Array& log_sum) {
  hx::run<Cpu>(attention_of(q, k, v, out, log_sum));
}

/// Writes the gradients of q, k and v, stacked.
inline void attention_gradients(const Array& q, const Array& k, const Array& v, const Array& out,
                                const Array& log_sum, const Array& d_out, const Array& gradients) {
  hx::require(d_out.size() == q.size() && gradients.size() == 3 * q.size(),
              "attention: the gradients do not fit the queries");
  const auto sink = [&](std::size_t i) { return hx::Sink<float>{gradients.data() + i * q.size()}; };
  std::vector<float> scratch(log_sum.size());
  hx::run<Cpu>(hx::detail::AttentionGradient<float>{attention_of(q, k, v, out, log_sum),
                                                    d_out.data(), scratch.data(), sink(0), sink(1),
                                                    sink(2)});
}

/// out = y − x, in one piece, so that each expert's weights are read once.
inline void block_change(const SharedBlock<Cpu>& shared, const Array& x, const Array& out) {
  hx::Recorder<Cpu>& tape = hx::detail::inference_recorder<Cpu>();
  const hx::Recorder<Cpu>::Scope scratch(tape);
  auto pass = shared.block.fire(tape, tape.use(view(x)));
  const auto result = shared.block.finish(tape, pass);
  view(out).assign(std::span(result.data(), static_cast<std::size_t>(result.size())));
}

inline void bind_kernels(nb::module_& module) {
  using nb::arg;
  module.def("multiply", multiply, arg("a"), arg("b"), arg("bias").none(), arg("out").noconvert());
  module.def("attention", attention);
  module.def("attention_gradients", attention_gradients);
  module.def("total_memory", Cpu::total_memory);
  nb::class_<SharedBlock<Cpu>>(module, "Block")
      .def(nb::init<nb::handle, ArraysOn<Cpu>>())
      .def("change", block_change, arg("x"), arg("out").noconvert());
}

}  // namespace bindings
