#pragma once

#include <concepts>
#include <cstdint>
#include <utility>

#include "hyperexpert/backend/cpu/isa.hpp"

namespace hyperexpert {

/// While it lives, this thread's large fp32 products on the CPU round their factors to 16 bits, if
/// the CPU multiplies those faster: to bfloat16, or to fixed point, which is more exact. Results
/// and all tensors stay in fp32. It is to a CPU what TF32 is to a GPU. With `false`, products are
/// exact again for a while.
class Bf16Products {
 public:
  explicit Bf16Products(bool wanted = true) : before_(std::exchange(state(), wanted)) {}
  ~Bf16Products() { state() = before_; }
  Bf16Products(const Bf16Products&) = delete;
  Bf16Products& operator=(const Bf16Products&) = delete;

  /// Whether products are being rounded now.
  static bool active() {
    return state() && cpu_isa() != CpuIsa::portable && cpu_isa() != CpuIsa::neon;
  }

 private:
  static bool& state() {
    thread_local bool wanted = false;
    return wanted;
  }

  bool before_;
};

namespace detail::cpu {

/// How a product may take its factors to 16 bits. Each allows those before it.
enum class Rounding : std::uint8_t {
  none,
  by_element,  // to bfloat16
  by_line,     // to fixed point, with a scale for each row of a and each column of b
};

/// What the calling thread has asked for.
template <class T>
Rounding allowed_rounding() {
  const bool rounds =
      std::same_as<T, bfloat16> || (std::same_as<T, float> && Bf16Products::active());
  return rounds ? Rounding::by_line : Rounding::none;
}

}  // namespace detail::cpu
}  // namespace hyperexpert
