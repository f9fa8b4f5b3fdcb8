#pragma once

// What the CPU's kernels tell the compiler about their loops, and the caches about their reads.

#include <cstddef>
#include <cstdint>

#include "hyperexpert/core/config.hpp"

// HX_INDEPENDENT: no iteration of the next loop reads what another writes.
// HX_UNROLL: the next loop indexes registers, so it has to disappear.
// nvcc hands a pragma that it does not know to the host's compiler, with a warning.
#if defined(__CUDA_ARCH__)
#define HX_INDEPENDENT
#define HX_UNROLL
#elif defined(__CUDACC__) && !defined(__clang__)
#define HX_FOR_GCC(text)                                                       \
  _Pragma("nv_diagnostic push") _Pragma("nv_diag_suppress 1675") _Pragma(text) \
      _Pragma("nv_diagnostic pop")
#define HX_INDEPENDENT _Pragma("GCC ivdep") HX_FOR_GCC("GCC unroll 1")
#define HX_UNROLL HX_FOR_GCC("GCC unroll 16")
#elif defined(__clang__)
#define HX_INDEPENDENT _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#define HX_UNROLL _Pragma("unroll")
#else
#define HX_INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#define HX_UNROLL _Pragma("GCC unroll 16")
#endif

// A kernel stays a function of its own. Under -O3 -march=native g++ would inline the micro-kernel
// into the loops around it, which then compete with it for registers.
#define HX_WHOLE_KERNEL __attribute__((flatten, noinline))

// Not every loop can be vectorised. clang warns where a marked one was not: at the loop, or at the
// function that it ended up in, which therefore must stay one of ours.
#ifdef __clang__
#define HX_BEGIN_QUIET_LOOPS \
  _Pragma("clang diagnostic push") _Pragma("clang diagnostic ignored \"-Wpass-failed\"")
#define HX_END_QUIET_LOOPS _Pragma("clang diagnostic pop")
#else
#define HX_BEGIN_QUIET_LOOPS
#define HX_END_QUIET_LOOPS
#endif

HX_BEGIN_QUIET_LOOPS
namespace hyperexpert::detail::cpu {

enum class CacheLevel : std::uint8_t { l2 = 2, l1 = 3 };  // __builtin_prefetch's localities

/// Asks for the line `bytes` past `at`. An integer sum, because that may lie past the matrix.
template <CacheLevel Level>
HX_INLINE void prefetch_past(const void* at, std::size_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto* line = reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(at) + bytes);
  __builtin_prefetch(line, 0, static_cast<int>(Level));
}

/// Asks for some bytes that a loop will reach later: hardware prefetchers do not follow short runs
/// at a long stride.
HX_INLINE void prefetch_run(const void* at, std::ptrdiff_t past, std::ptrdiff_t bytes) {
  for (std::ptrdiff_t done = 0; done < bytes; done += 64)
    prefetch_past<CacheLevel::l2>(at, static_cast<std::size_t>(past + done));
}

template <class Body>
__attribute__((flatten)) HX_COLD void run_unvectorised(const Body& body) {
  body();
}

}  // namespace hyperexpert::detail::cpu
HX_END_QUIET_LOOPS
