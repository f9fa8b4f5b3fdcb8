#pragma once

// Instruction-set traits: the few vector operations that the product kernels are written in.
//
// `run` compiles a whole inlined kernel for its instruction set, so a plain -O2 build has them all.
// Vectors pass by reference, because the kernel templates themselves carry no target, and the
// calling convention for vectors depends on it.

#include <cstddef>
#include <cstdint>

#include "hyperexpert/core/scalar.hpp"

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
#define HX_X86 1
#include <immintrin.h>
#define HX_AVX2 __attribute__((target("avx2,fma")))
#define HX_AVX512 __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")))
#define HX_AVX512_BF16 \
  __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")))
#elif defined(__AARCH64EL__) && !defined(__CUDACC__)  // not every nvcc parses <arm_neon.h>
#define HX_NEON 1
#include <arm_neon.h>
#ifdef __clang__
#define HX_NEON_BF16 __attribute__((target("bf16")))
#else
#define HX_NEON_BF16 __attribute__((target("+bf16")))
#endif
#endif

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

template <class Body>
__attribute__((flatten)) HX_COLD void run_unvectorised(const Body& body) {
  body();
}

/// The compiler's own vectors, for any CPU and for double.
template <class A, int Lanes = 4>
struct Plain {
  static constexpr int lanes = Lanes;
  static constexpr int tile_vectors = 2;  // for as few as 16 registers

  struct Vector {
    A lane __attribute__((vector_size(Lanes * sizeof(A))));
  };

  template <class Body>
  HX_WHOLE_KERNEL static void run(const Body& body) {
    body();
  }

  template <class T>
  static void load(Vector& v, const T* from) {
    for (int i = 0; i < Lanes; ++i) v.lane[i] = widen(from[i]);
  }
  static void load(Vector& v, const A* from) { __builtin_memcpy(&v.lane, from, sizeof v); }
  static void store(A* to, const Vector& v) { __builtin_memcpy(to, &v.lane, sizeof v); }
  static void broadcast(Vector& v, A value) { v.lane = value - decltype(v.lane){}; }
  static void add(Vector& sum, const Vector& v) { sum.lane += v.lane; }
  static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    sum.lane += a.lane * b.lane;
  }
  static A total(const Vector& v) {
    A sum = 0;
    for (int i = 0; i < Lanes; ++i) sum += v.lane[i];
    return sum;
  }
};

#ifdef HX_X86

struct Avx2 {
  static constexpr int lanes = 8;
  static constexpr int tile_vectors = 2;     // of 16 registers: 6 × 2 sums, 2 of b, 1 of a
  static constexpr int block_columns = 128;  // × 512 words: half of a 512 KiB L2 cache
  static constexpr bool pairs = false;

  struct Vector {
    __m256 value;
  };

  template <class Body>
  HX_AVX2 HX_WHOLE_KERNEL static void run(const Body& body) {
    body();
  }

  HX_AVX2 static void load(Vector& v, const float* from) { v.value = _mm256_loadu_ps(from); }
  HX_AVX2 static void load(Vector& v, const bfloat16* from) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    v.value = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }
  HX_AVX2 static void store(float* to, const Vector& v) { _mm256_storeu_ps(to, v.value); }
  HX_AVX2 static void broadcast(Vector& v, float value) { v.value = _mm256_set1_ps(value); }
  HX_AVX2 static void add(Vector& sum, const Vector& v) {
    sum.value = _mm256_add_ps(sum.value, v.value);
  }
  HX_AVX2 static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    sum.value = _mm256_fmadd_ps(a.value, b.value, sum.value);
  }
  HX_AVX2 static float total(const Vector& v) {
    __m128 sum = _mm_add_ps(_mm256_castps256_ps128(v.value), _mm256_extractf128_ps(v.value, 1));
    sum = _mm_add_ps(sum, _mm_movehl_ps(sum, sum));
    return _mm_cvtss_f32(_mm_add_ss(sum, _mm_movehdup_ps(sum)));
  }
};

/// Serves the packed kernel alone: memory, not vector width, limits the streaming ones.
struct Avx512 {
  static constexpr int lanes = 16;
  static constexpr int tile_vectors = 4;     // of 32 registers: 6 × 4 sums, 4 of b, 1 of a
  static constexpr int block_columns = 256;  // × 512 words: half of a 1 MiB L2 cache
  static constexpr bool pairs = false;

  struct Vector {
    __m512 value;
  };

  template <class Body>
  HX_AVX512 HX_WHOLE_KERNEL static void run(const Body& body) {
    body();
  }

  HX_AVX512 static void load(Vector& v, const float* from) { v.value = _mm512_loadu_ps(from); }
  HX_AVX512 static void store(float* to, const Vector& v) { _mm512_storeu_ps(to, v.value); }
  HX_AVX512 static void broadcast(Vector& v, float value) { v.value = _mm512_set1_ps(value); }
  HX_AVX512 static void add(Vector& sum, const Vector& v) {
    sum.value = _mm512_add_ps(sum.value, v.value);
  }
  HX_AVX512 static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    sum.value = _mm512_fmadd_ps(a.value, b.value, sum.value);
  }
};

/// Each 32-bit lane of a factor holds two bfloat16, neighbours along k; the sums stay float.
struct Avx512Bf16 : Avx512 {
  static constexpr bool pairs = true;

  template <class Body>
  HX_AVX512_BF16 HX_WHOLE_KERNEL static void run(const Body& body) {
    body();
  }

  HX_AVX512_BF16 static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    sum.value = _mm512_dpbf16_ps(sum.value, reinterpret_cast<__m512bh>(a.value),
                                 reinterpret_cast<__m512bh>(b.value));
  }
};

#elif defined(HX_NEON)

/// Every 64-bit Arm CPU has it, so it needs no target.
struct Neon {
  static constexpr int lanes = 4;
  static constexpr int tile_vectors = 4;     // of 32 registers: 6 × 4 sums, 4 of b, 1 of a
  static constexpr int block_columns = 128;  // × 512 words: half of a 512 KiB L2 cache
  static constexpr bool pairs = false;

  struct Vector {
    float32x4_t value;
  };

  template <class Body>
  HX_WHOLE_KERNEL static void run(const Body& body) {
    body();
  }

  static void load(Vector& v, const float* from) { v.value = vld1q_f32(from); }
  static void load(Vector& v, const bfloat16* from) {
    const uint16x4_t halves = vld1_u16(reinterpret_cast<const std::uint16_t*>(from));
    v.value = vreinterpretq_f32_u32(vshll_n_u16(halves, 16));
  }
  static void store(float* to, const Vector& v) { vst1q_f32(to, v.value); }
  static void broadcast(Vector& v, float value) { v.value = vdupq_n_f32(value); }
  static void add(Vector& sum, const Vector& v) { sum.value = vaddq_f32(sum.value, v.value); }
  static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    sum.value = vfmaq_f32(sum.value, a.value, b.value);
  }
  static float total(const Vector& v) { return vaddvq_f32(v.value); }
};

/// Pairs of bfloat16, as in Avx512Bf16.
struct NeonBf16 : Neon {
  static constexpr bool pairs = true;

  template <class Body>
  HX_NEON_BF16 HX_WHOLE_KERNEL static void run(const Body& body) {
    body();
  }

  /// Not the intrinsic, which older compilers declare only if the whole build may use it.
  HX_NEON_BF16 static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum.value) : "w"(a.value), "w"(b.value));
  }
};

#endif

}  // namespace hyperexpert::detail::cpu
HX_END_QUIET_LOOPS
