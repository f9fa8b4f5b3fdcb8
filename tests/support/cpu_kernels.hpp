#pragma once

// For tests that choose the CPU's kernels.

#include <array>
#include <cstdint>

#include "support/check.hpp"

namespace support {

#if defined(HX_TEST_EMULATED_CPU) || !defined(__OPTIMIZE__)
inline constexpr bool slow_build = true;
#else
inline constexpr bool slow_build = false;
#endif

struct RestoreSettings {
  hx::CpuIsa isa = hx::cpu_isa();
  int threads = hx::cpu_threads();

  ~RestoreSettings() {  // NOLINT(bugprone-exception-escape): both values are known to be valid
    hx::limit_cpu_isa(isa);
    hx::set_cpu_threads(threads);
  }
};

inline auto needs(hx::CpuIsa isa) {
  return boost::unit_test::precondition([isa](boost::unit_test::test_unit_id) {
    boost::test_tools::assertion_result result(hx::detail::cpu::best_isa_up_to(isa) == isa);
    result.message() << "this CPU has no " << to_string(isa);
    return result;
  });
}

#ifdef HX_X86

/// AVX-512's tile in plain C++, so that its packing and blocking are tested on any AVX2 machine.
template <hx::detail::cpu::Word Kind>
struct WideTile : hx::detail::cpu::Plain<float, hx::detail::cpu::Avx512::lanes> {
  using Real = hx::detail::cpu::Avx512;
  using Word = hx::detail::cpu::Word;
  static constexpr int registers = Real::registers;
  static constexpr int tile_vectors = Real::tile_vectors;
  static constexpr int block_columns = Real::block_columns;
  static constexpr Word word = Kind;

  /// It keeps every bit of a word, which arithmetic on it would not.
  static void broadcast(Vector& v, float value) {
    for (int i = 0; i < lanes; ++i) v.lane[i] = value;
  }
  static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    using Pairs = std::conditional_t<Kind == Word::fixed_pair, std::int16_t, hx::bfloat16>;
    const auto* x = reinterpret_cast<const Aliased<Pairs>*>(&a);
    const auto* y = reinterpret_cast<const Aliased<Pairs>*>(&b);
    auto* whole = reinterpret_cast<Aliased<std::uint32_t>*>(&sum);
    if constexpr (Kind == Word::single) {
      sum.lane += a.lane * b.lane;
    } else {
      for (int i = 0; i < 2 * lanes; ++i) {
        if constexpr (Kind == Word::fixed_pair) {
          whole[i / 2].value += static_cast<std::uint32_t>(x[i].value * y[i].value);
        } else {
          sum.lane[i / 2] += x[i].value * y[i].value;
        }
      }
    }
  }
  static void to_floats(Vector& v) {
    for (int i = 0; i < lanes; ++i)
      v.lane[i] = static_cast<float>(hx::detail::bit_cast<std::int32_t>(v.lane[i]));
  }
  static void scale(Vector& v, const Vector& by) { v.lane *= by.lane; }

 private:
  template <class T>
  struct __attribute__((may_alias)) Aliased {
    T value;
  };
};

template <hx::detail::cpu::Word Kind, class T, class Out>
void on_wide_tile(const hx::Product<T, Out>& product) {
  hx::detail::cpu::tiled_product(product, hx::detail::cpu::tile_kernel<WideTile<Kind>>);
}

#endif

}  // namespace support
