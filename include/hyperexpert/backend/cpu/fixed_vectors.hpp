#pragma once

// The traits for fixed point. A lane of a factor holds two int16, and a lane of a sum one int32
// until `to_floats`. fixed_point.hpp says why no sum overflows.

#include "hyperexpert/backend/cpu/vectors.hpp"

#ifdef HX_X86

HX_BEGIN_QUIET_LOOPS
namespace hyperexpert::detail::cpu {

/// vpdpwssd multiplies pairs and adds them to the sum.
struct AvxVnni : Avx2 {
  static constexpr Word word = Word::fixed_pair;

  /// Not the intrinsic, which not every compiler has.
  HX_AVX2 static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum.value) : "x"(a.value), "x"(b.value));
  }
  HX_AVX2 static void to_floats(Vector& v) {
    v.value = _mm256_cvtepi32_ps(_mm256_castps_si256(v.value));
  }
  HX_AVX2 static void scale(Vector& v, const Vector& by) { v.value *= by.value; }
};

/// vpmaddwd and an add fill all four of a core's vector pipes, and a broadcast takes one of them
/// too. So the tile is 3 × 4, which needs half the broadcasts of 6 × 2, and the half of b that
/// finds no register is read by the multiplication itself. In asm, since compilers spill or reorder
/// it.
struct Avx2Fixed : AvxVnni {
  static constexpr int tile_vectors = 4;
  static constexpr int held_vectors = 2;  // of 16 registers: 12 sums, 2 of b, 1 of a, 1 product

  HX_AVX2 static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    __m256 product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
        : "+x"(sum.value), "=&x"(product)
        : "x"(a.value), "x"(b.value));
  }
  HX_AVX2 static void multiply_add(Vector& sum, const Vector& a, const float* b) {
    __m256 product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
        : "+x"(sum.value), "=&x"(product)
        : "x"(a.value), "m"(*reinterpret_cast<const __m256_u*>(b)));
  }
};

struct Avx512Fixed : Avx512 {
  static constexpr Word word = Word::fixed_pair;

  HX_AVX512 static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    __m512 product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum.value), "=&v"(product)
        : "v"(a.value), "v"(b.value));
  }
  HX_AVX512 static void to_floats(Vector& v) {
    v.value = _mm512_maskz_cvtepi32_ps(0xffff, _mm512_castps_si512(v.value));
  }
  HX_AVX512 static void scale(Vector& v, const Vector& by) { v.value *= by.value; }
};

struct Avx512Vnni : Avx512Fixed {
  HX_AVX512 static void multiply_add(Vector& sum, const Vector& a, const Vector& b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum.value) : "v"(a.value), "v"(b.value));
  }
};

}  // namespace hyperexpert::detail::cpu
HX_END_QUIET_LOOPS

#endif
