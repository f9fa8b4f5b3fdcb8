#pragma once

#include "hyperexpert/backend/cpu/vectors.hpp"
#include "hyperexpert/core/math.hpp"

// Kernel bodies call the team, so it is HX_KERNEL too. nvcc must let it call the host's lambdas.
#ifdef __CUDACC__
#define HX_TAKES_HOST_CODE _Pragma("nv_exec_check_disable")
#else
#define HX_TAKES_HOST_CODE
#endif

HX_BEGIN_QUIET_LOOPS
namespace hyperexpert::detail::cpu {

/// The team of core/kernels/launch.hpp on a CPU: one thread's vector lanes. Loops go in blocks of a
/// fixed length, the only kind that g++ vectorises at -O2, and a sum's order does not depend on the
/// instruction set.
struct Team {
  static constexpr Index lanes = 32;
  static constexpr bool moves_packs = false;  // the compiler vectorises plain loops

  HX_TAKES_HOST_CODE
  template <class F>
  HX_KERNEL static void for_each(Index n, const F& f) {
    Index first = 0;
    for (; first + lanes <= n; first += lanes) {
      HX_INDEPENDENT
      for (Index lane = 0; lane < lanes; ++lane) f(first + lane);
    }
    for (; first < n; ++first) f(first);
  }

  HX_TAKES_HOST_CODE
  template <class F>
  HX_KERNEL static auto sum(Index n, const F& f) {
    using A = decltype(f(Index{}));
    return reduce(n, f, A{0}, [](A a, A b) { return a + b; });
  }

  HX_TAKES_HOST_CODE
  template <class F>
  HX_KERNEL static auto max(Index n, const F& f) {
    using A = decltype(f(Index{}));
    return reduce(n, f, -infinity<A>, [](A a, A b) { return b > a ? b : a; });
  }

  HX_TAKES_HOST_CODE
  template <class F, class Emit>
  HX_KERNEL static void column_sums(Index rows, Index n, const F& f, const Emit& emit) {
    constexpr Index block = 4 * lanes;
    for (Index first = 0; first < n; first += block) {
      decltype(f(Index{}, Index{})) sums[block] = {};
      const Index count = smaller(block, n - first);
      for (Index row = 0; row < rows; ++row) {
        for_each(count, [&](Index i) { sums[i] += f(row, first + i); });
      }
      for_each(count, [&](Index i) { emit(first + i, sums[i]); });
    }
  }

  HX_TAKES_HOST_CODE
  template <class F>
  HX_KERNEL static void once(const F& f) {
    f();
  }

 private:
  HX_TAKES_HOST_CODE
  template <class A, class F, class Join>
  HX_KERNEL static A reduce(Index n, const F& f, A result, const Join& join) {
    Index first = 0;
    if (n >= lanes) {
      A partial[lanes];
      for (A& value : partial) value = result;
      for (; first + lanes <= n; first += lanes) {
        HX_INDEPENDENT
        for (Index lane = 0; lane < lanes; ++lane)
          partial[lane] = join(partial[lane], f(first + lane));
      }
      A quarter[4];
      for (Index i = 0; i < 16; ++i) partial[i] = join(partial[i], partial[i + 16]);
      for (Index i = 0; i < 4; ++i) {
        quarter[i] = join(join(partial[i], partial[i + 4]), join(partial[i + 8], partial[i + 12]));
      }
      result = join(join(quarter[0], quarter[1]), join(quarter[2], quarter[3]));
    }
    for (; first < n; ++first) result = join(result, f(first));
    return result;
  }
};

}  // namespace hyperexpert::detail::cpu
HX_END_QUIET_LOOPS
