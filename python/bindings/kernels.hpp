#pragma once

// The kernels that stand in for PyTorch's while a teacher runs on a CPU.

#include "arrays.hpp"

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
  hx::multiply_matrices<B>(hx::Product<float>{m, n, k, factor_of(a), factor_of(b), out.data(), n,
                                              nullptr, bias ? bias->data() : nullptr});
}

inline void attention(const Array& q, const Array& k, const Array& v, Index heads,
                      const Array& out) {
  thread_local hx::Recorder<B> recorder;
  const hx::Recorder<B>::Scope scratch(recorder);
  const auto mixed = hx::attention(recorder, view(q), view(k), view(v), heads);
  view(out).assign(std::span(mixed.data(), static_cast<std::size_t>(mixed.size())));
}

inline void bind_kernels(nb::module_& module) {
  using nb::arg;
  using Gram = hx::Gram<B, float>;
  module.def("multiply", multiply, arg("a"), arg("b"), arg("bias").none(), arg("out").noconvert());
  module.def("attention", attention, arg("q"), arg("k"), arg("v"), arg("heads"),
             arg("out").noconvert());
  module.def("set_threads", hx::set_cpu_threads);
  module.def("total_memory", B::total_memory);
  nb::class_<Gram>(module, "Gram")
      .def(nb::init<Index>())
      .def("add", [](Gram& gram, const Array& rows) { gram.add(view(rows)); })
      .def("mean", [](const Gram& gram) { return array_of(gram.divided_by(gram.rows())); });
}

}  // namespace bindings
