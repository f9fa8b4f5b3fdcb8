#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "hyperexpert/backend/cpu/vectors.hpp"
#include "hyperexpert/core/error.hpp"

#ifdef HX_X86
#include <cpuid.h>
#elif defined(HX_NEON) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(HX_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace hyperexpert {

/// The CPU kernels' instruction sets. Each is preferred to those of its architecture before it.
enum class CpuIsa : std::uint8_t {
  portable,
  avx2,
  avx_vnni,
  avx512,
  avx512_vnni,
  avx512_bf16,
  neon,
  neon_bf16
};

namespace detail::cpu {

inline constexpr std::array<std::string_view, 8> isa_names{
    "portable", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "neon", "neon_bf16"};

#ifdef HX_X86
/// Older compilers have no name for it.
inline bool has_avx_vnni() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a >> 4 & 1) != 0;
}
#endif

/// Chosen by the CPU's features and never by timing, so that results repeat.
inline CpuIsa supported_isa() {
#ifdef HX_X86
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return CpuIsa::portable;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return has_avx_vnni() ? CpuIsa::avx_vnni : CpuIsa::avx2;
  }
  if (!__builtin_cpu_supports("avx512vnni")) return CpuIsa::avx512;
  // Intel's cores issue vdpbf16ps at a fraction of the rate of vpdpwssd, and AMD's at the same.
  return __builtin_cpu_supports("avx512bf16") && !__builtin_cpu_is("intel") ? CpuIsa::avx512_bf16
                                                                            : CpuIsa::avx512_vnni;
#elif defined(HX_NEON)
  int has_bf16 = 0;
#ifdef __linux__
  has_bf16 =
      static_cast<int>(getauxval(AT_HWCAP2) >> 14 & 1);  // HWCAP2_BF16, which old headers lack
#elif defined(__APPLE__)
  std::size_t size = sizeof has_bf16;
  sysctlbyname("hw.optional.arm.FEAT_BF16", &has_bf16, &size, nullptr, 0);
#endif
  return has_bf16 != 0 ? CpuIsa::neon_bf16 : CpuIsa::neon;
#else
  return CpuIsa::portable;
#endif
}

/// Another architecture's instruction set is no limit.
inline CpuIsa best_isa_up_to(CpuIsa limit) {
  const CpuIsa best = supported_isa();
  const bool foreign =
      limit != CpuIsa::portable && (limit >= CpuIsa::neon) != (best >= CpuIsa::neon);
#ifdef HX_X86
  if (limit == CpuIsa::avx_vnni && !has_avx_vnni()) limit = CpuIsa::avx2;
#endif
  return foreign ? best : std::min(best, limit);
}

HX_COLD CpuIsa initial_isa() {
  const char* limit = std::getenv("HYPEREXPERT_MAX_ISA");
  if (limit == nullptr || *limit == '\0') return supported_isa();
  const auto* found = std::find(isa_names.begin(), isa_names.end(), limit);
  require(found != isa_names.end(), "HYPEREXPERT_MAX_ISA is '", limit,
          "', but must be portable, avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, neon or "
          "neon_bf16");
  return best_isa_up_to(static_cast<CpuIsa>(found - isa_names.begin()));
}

inline std::atomic<CpuIsa>& active_isa() {
  static std::atomic<CpuIsa> isa{initial_isa()};
  return isa;
}

}  // namespace detail::cpu

/// The instruction set in use: the best that this CPU has, up to $HYPEREXPERT_MAX_ISA.
HX_OUTLINE CpuIsa cpu_isa() { return detail::cpu::active_isa().load(std::memory_order_relaxed); }

/// From now on, uses the best instruction set that this CPU has, up to `limit`.
inline void limit_cpu_isa(CpuIsa limit) {
  detail::cpu::active_isa() = detail::cpu::best_isa_up_to(limit);
}

inline std::string_view to_string(CpuIsa isa) {
  return detail::cpu::isa_names[static_cast<std::size_t>(isa)];
}

namespace detail::cpu {

/// Runs the body with its loops vectorised for the instruction set in use. An x86 CPU without AVX2
/// is too rare to pay for one more vectorised copy of every kernel in every build.
template <class Body>
void vectorised(const Body& body) {
#ifdef HX_X86
  const CpuIsa isa = cpu_isa();
  if (isa >= CpuIsa::avx512) return Avx512::run(body);
  if (isa >= CpuIsa::avx2) return Avx2::run(body);
  run_unvectorised(body);
#else
  Plain<float>::run(body);  // on Arm the compiler vectorises it with NEON
#endif
}

}  // namespace detail::cpu
}  // namespace hyperexpert
