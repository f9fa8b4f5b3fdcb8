#pragma once

// Instruction-set traits: the few vector operations that the product kernels are written in.
//
// `run` compiles a whole inlined kernel for its instruction set, so a plain -O2 build has them all.
// Vectors pass by reference, because the kernel templates themselves carry no target, and the
// calling convention for vectors depends on it.

#include <cstddef>
#include <cstdint>

#include "hyperexpert/backend/cpu/compiler_hints.hpp"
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

HX_BEGIN_QUIET_LOOPS
namespace hyperexpert::detail::cpu {

/// What each 32-bit lane of a packed factor holds. A pair is two neighbours along k.
enum class Word : std::uint8_t { single, bf16_pair, fixed_pair };

/// The compiler's own vectors, for any CPU and for double.
template <class A, int Lanes = 4>
struct Plain {
  static constexpr int lanes = Lanes;
  static constexpr int tile_vectors = 2;  // for as few as 16 registers
  static constexpr int registers = 16;
  static constexpr Word word = Word::single;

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
  static constexpr int registers = 16;
  static constexpr int tile_vectors = 2;     // of 16 registers: 6 × 2 sums, 2 of b, 1 of a
  static constexpr int block_columns = 128;  // × 512 words: half of a 512 KiB L2 cache
  static constexpr Word word = Word::single;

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
  HX_AVX2 static void load(Vector& v, const std::int8_t* from) {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
    v.value = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
  }
  /// The lanes of v sum to x[32] · w[32].
  HX_AVX2 static void dot_group(Vector& v, const std::int16_t* x, const std::int8_t* w) {
    const auto* wide = reinterpret_cast<const __m256i*>(x);
    const auto* bytes = reinterpret_cast<const __m128i*>(w);
    const __m256i low = _mm256_cvtepi8_epi16(_mm_loadu_si128(bytes));
    const __m256i high = _mm256_cvtepi8_epi16(_mm_loadu_si128(bytes + 1));
    v.value =
        _mm256_cvtepi32_ps(_mm256_add_epi32(_mm256_madd_epi16(low, _mm256_loadu_si256(wide)),
                                            _mm256_madd_epi16(high, _mm256_loadu_si256(wide + 1))));
  }
  HX_AVX2 static void store(float* to, const Vector& v) { _mm256_storeu_ps(to, v.value); }
  HX_AVX2 static void broadcast(Vector& v, float value) { v.value = _mm256_set1_ps(value); }
  HX_AVX2 static void broadcast(Vector& v, const bfloat16* from) {
    v.value = _mm256_castsi256_ps(
        _mm256_slli_epi32(_mm256_set1_epi16(static_cast<short>(from->bits)), 16));
  }
  HX_AVX2 static void add(Vector& sum, const Vector& v) {
    sum.value = _mm256_add_ps(sum.value, v.value);
  }
  HX_AVX2 static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    sum.value = _mm256_fmadd_ps(a.value, b.value, sum.value);
  }
  /// Four totals for little more than the price of one.
  HX_AVX2 static void totals(const Vector (&sums)[4], float* out) {
    __m256 pairs[2];
    for (Index i = 0; i < 2; ++i) {
      const __m256 a = sums[2 * i].value;
      const __m256 b = sums[2 * i + 1].value;
      pairs[i] = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    }
    const __m256 fours =
        _mm256_shuffle_ps(pairs[0], pairs[1], 0x44) + _mm256_shuffle_ps(pairs[0], pairs[1], 0xee);
    _mm_storeu_ps(out, _mm256_castps256_ps128(fours) + _mm256_extractf128_ps(fours, 1));
  }
  HX_AVX2 static float total(const Vector& v) {
    __m128 sum = _mm_add_ps(_mm256_castps256_ps128(v.value), _mm256_extractf128_ps(v.value, 1));
    sum = _mm_add_ps(sum, _mm_movehl_ps(sum, sum));
    return _mm_cvtss_f32(_mm_add_ss(sum, _mm_movehdup_ps(sum)));
  }
};

/// Serves the kernels for many rows alone: memory, not vector width, limits the streaming ones.
struct Avx512 {
  static constexpr int lanes = 16;
  static constexpr int registers = 32;
  static constexpr int tile_vectors = 4;     // of 32 registers: 6 × 4 sums, 4 of b, 1 of a
  static constexpr int block_columns = 256;  // × 512 words: half of a 1 MiB L2 cache
  static constexpr Word word = Word::single;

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
  /// As Avx2's. The masked forms spare g++ 12's warnings.
  HX_AVX512 static void totals(const Vector (&sums)[4], float* out) {
    __m512 pairs[2];
    for (Index i = 0; i < 2; ++i) {
      const __m512 a = sums[2 * i].value;
      const __m512 b = sums[2 * i + 1].value;
      pairs[i] = _mm512_maskz_unpacklo_ps(0xffff, a, b) + _mm512_maskz_unpackhi_ps(0xffff, a, b);
    }
    const __m512 fours = _mm512_maskz_shuffle_ps(0xffff, pairs[0], pairs[1], 0x44) +
                         _mm512_maskz_shuffle_ps(0xffff, pairs[0], pairs[1], 0xee);
    const __m256 halves =
        _mm512_maskz_extractf32x8_ps(0xff, fours, 0) + _mm512_maskz_extractf32x8_ps(0xff, fours, 1);
    _mm_storeu_ps(out, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
  }
};

/// Each 32-bit lane of a factor holds two bfloat16, neighbours along k; the sums stay float.
struct Avx512Bf16 : Avx512 {
  static constexpr Word word = Word::bf16_pair;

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
  static constexpr int registers = 32;
  static constexpr int tile_vectors = 4;     // of 32 registers: 6 × 4 sums, 4 of b, 1 of a
  static constexpr int block_columns = 128;  // × 512 words: half of a 512 KiB L2 cache
  static constexpr Word word = Word::single;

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
  static void load(Vector& v, const std::int8_t* from) {
    std::int32_t four = 0;
    __builtin_memcpy(&four, from, sizeof four);
    const int16x8_t halves = vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)));
    v.value = vcvtq_f32_s32(vmovl_s16(vget_low_s16(halves)));
  }
  static void dot_group(Vector& v, const std::int16_t* x, const std::int8_t* w) {
    int32x4_t sum = vdupq_n_s32(0);
    HX_UNROLL
    for (int i = 0; i < 32; i += 8) {
      const int16x8_t a = vld1q_s16(x + i);
      const int16x8_t b = vmovl_s8(vld1_s8(w + i));
      sum = vmlal_high_s16(vmlal_s16(sum, vget_low_s16(a), vget_low_s16(b)), a, b);
    }
    v.value = vcvtq_f32_s32(sum);
  }
  static void store(float* to, const Vector& v) { vst1q_f32(to, v.value); }
  static void broadcast(Vector& v, float value) { v.value = vdupq_n_f32(value); }
  static void broadcast(Vector& v, const bfloat16* from) { v.value = vdupq_n_f32(*from); }
  static void add(Vector& sum, const Vector& v) { sum.value = vaddq_f32(sum.value, v.value); }
  static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    sum.value = vfmaq_f32(sum.value, a.value, b.value);
  }
  static float total(const Vector& v) { return vaddvq_f32(v.value); }
};

/// Pairs of bfloat16, as in Avx512Bf16.
struct NeonBf16 : Neon {
  static constexpr Word word = Word::bf16_pair;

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
