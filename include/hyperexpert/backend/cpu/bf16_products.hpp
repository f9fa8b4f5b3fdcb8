#pragma once

#include "hyperexpert/backend/cpu/product.hpp"

namespace hyperexpert {

/// While it lives, this thread's large fp32 products on the CPU round their factors to bfloat16, if
/// the CPU multiplies those faster. Sums, results and all tensors stay in fp32. It is to a CPU what
/// TF32 is to a GPU. With `false`, products are exact again for a while.
class Bf16Products {
 public:
  template <class T = float>  // so that it is compiled only where it is used
  explicit Bf16Products(bool wanted = true)
      : scope_(wanted && is_faster() ? multiply<T> : nullptr) {}

  /// Whether products are being rounded now.
  static bool active() { return detail::cpu::LargeFloatProducts::chosen() != nullptr; }

 private:
  template <class T>
  static void multiply(const Product<T>& p) {
    if (p.m <= 0 || p.n <= 0) return;
#ifdef HX_X86
    detail::cpu::PackedProduct<detail::cpu::Avx512Bf16, T, T>::run(p);
#elif defined(HX_NEON)
    detail::cpu::PackedProduct<detail::cpu::NeonBf16, T, T>::run(p);
#endif
  }

  static bool is_faster() {
    return cpu_isa() == CpuIsa::avx512_bf16 || cpu_isa() == CpuIsa::neon_bf16;
  }

  detail::cpu::LargeFloatProducts scope_;
};

}  // namespace hyperexpert
