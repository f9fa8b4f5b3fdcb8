#pragma once

// The innermost loops for one token: a few rows of weights, of any stored type, read where they
// lie.

#include <cstdint>

#include "hyperexpert/backend/cpu/eigen_cpu.hpp"
#include "hyperexpert/backend/cpu/fixed_point.hpp"

namespace hyperexpert::detail::cpu {

/// The rows to read side by side: one alone leaves memory idle.
inline constexpr int streams = 4;

/// Widening takes so many instructions that the core does not reach far enough ahead by itself.
struct ReadAhead {
  template <class T>
  HX_INLINE void operator()(const T* at) const {
    if constexpr (sizeof(T) < sizeof(float)) prefetch_past<CacheLevel::l1>(at, 1024);
  }
};

/// sums[s · step] += a · b[s] for `Count` rows of b.
template <class Isa, int Count, class T, class Ahead = ReadAhead>
HX_INLINE void add_dots(const T* a, const T* b, Index stride, Index size, Wide<T>* sums, Index step,
                        Ahead read_ahead = {}) {
  typename Isa::Vector even[Count] = {};
  typename Isa::Vector odd[Count] = {};
  Index i = 0;
  for (; i + 2 * Isa::lanes <= size; i += 2 * Isa::lanes) {
    typename Isa::Vector a_even, a_odd, b_part;
    Isa::load(a_even, a + i);
    Isa::load(a_odd, a + i + Isa::lanes);
    HX_UNROLL
    for (int s = 0; s < Count; ++s) {
      read_ahead(b + s * stride + i);
      Isa::load(b_part, b + s * stride + i);
      Isa::multiply_add(even[s], a_even, b_part);
      Isa::load(b_part, b + s * stride + i + Isa::lanes);
      Isa::multiply_add(odd[s], a_odd, b_part);
    }
  }
  HX_UNROLL
  for (int s = 0; s < Count; ++s) {
    Isa::add(even[s], odd[s]);
    sums[s * step] += Isa::total(even[s]);
  }
  for (; i < size; ++i) {
    for (int s = 0; s < Count; ++s) sums[s * step] += widen(a[i]) * widen(b[s * stride + i]);
  }
}

/// sums += Σ a[s · step] · b[s] over `Count` rows of b.
template <class Isa, int Count, class S, class T, class Ahead = ReadAhead>
HX_INLINE void add_scaled_rows(const S* a, Index step, const T* b, Index stride, Index size,
                               Wide<T>* sums, Ahead read_ahead = {}) {
  typename Isa::Vector weights[Count];
  HX_UNROLL
  for (int s = 0; s < Count; ++s) Isa::broadcast(weights[s], widen(a[s * step]));
  Index i = 0;
  for (; i + Isa::lanes <= size; i += Isa::lanes) {
    typename Isa::Vector sum, b_part;
    Isa::load(sum, sums + i);
    HX_UNROLL
    for (int s = 0; s < Count; ++s) {
      read_ahead(b + s * stride + i);
      Isa::load(b_part, b + s * stride + i);
      Isa::multiply_add(sum, weights[s], b_part);
    }
    Isa::store(sums + i, sum);
  }
  for (; i < size; ++i) {
    for (int s = 0; s < Count; ++s) sums[i] += widen(a[s * step]) * widen(b[s * stride + i]);
  }
}

/// A row of a in fixed point, which multiplies 8-bit weights without widening them to floats.
struct FixedRow {
  const std::int16_t* values;
  float scale;
};

/// Rows [rows, depth] of a, in the thread's scratch.
template <class T>
class FixedRows {
 public:
  FixedRows([[maybe_unused]] const T* a, [[maybe_unused]] Index stride, Index rows, Index depth)
      : words_(ceil_div(depth, 2)),
        scales_(thread_scratch<FixedRow, float>(round_up(rows, 16) + rows * words_)),
        data_(scales_ + round_up(rows, 16)) {
#if defined(HX_X86) || defined(HX_NEON)
    fix_rows(a, stride, rows, depth, data_, words_, scales_, 0);
#endif
  }

  FixedRow operator[](Index row) const {
    return {reinterpret_cast<const std::int16_t*>(data_ + row * words_), scales_[row]};
  }

 private:
  Index words_;
  float* scales_;
  float* data_;
};

// The same two for 8-bit weights. With several rows, the stride is whole groups.

/// f(i) for the elements that lie outside b's whole groups, and g(i) for each group's first.
template <class F, class G>
HX_INLINE void by_group(const Int8Pointer& b, Index size, const F& f, const G& g) {
  Index i = 0;
  for (; i < smaller(b.lead(), size); ++i) f(i);
  for (const bfloat16* scale = b.scale(i); i + int8_group <= size; i += int8_group) g(i, scale++);
  for (; i < size; ++i) f(i);
}

template <class Isa, int Count, class Ahead = ReadAhead>
HX_INLINE void add_dots(FixedRow a, Int8Pointer b, Index stride, Index size, float* sums,
                        Index step, Ahead read_ahead = {}) {
  typename Isa::Vector dots[Count] = {};
  float edges[Count] = {};
  const std::int8_t* bytes = b.bytes();
  const Index groups_apart = stride / int8_group;
  by_group(
      b, size,
      [&](Index i) {
        for (int s = 0; s < Count; ++s)
          edges[s] += static_cast<float>(a.values[i]) * b[s * stride + i];
      },
      [&](Index i, const bfloat16* scales) {
        HX_UNROLL
        for (int s = 0; s < Count; ++s) {
          read_ahead(bytes + s * stride + i);
          typename Isa::Vector dot, scale;
          Isa::dot_group(dot, a.values + i, bytes + s * stride + i);
          Isa::broadcast(scale, scales + s * groups_apart);
          Isa::multiply_add(dots[s], dot, scale);
        }
      });
  HX_UNROLL
  for (int s = 0; s < Count; ++s) sums[s * step] += (Isa::total(dots[s]) + edges[s]) * a.scale;
}

template <class Isa, int Count, class S, class Ahead = ReadAhead>
HX_INLINE void add_scaled_rows(const S* a, Index step, Int8Pointer b, Index stride, Index size,
                               float* sums, Ahead read_ahead = {}) {
  float weights[Count];
  for (int s = 0; s < Count; ++s) weights[s] = widen(a[s * step]);
  const std::int8_t* bytes = b.bytes();
  const Index groups_apart = stride / int8_group;
  by_group(
      b, size,
      [&](Index i) {
        for (int s = 0; s < Count; ++s) sums[i] += weights[s] * b[s * stride + i];
      },
      [&](Index i, const bfloat16* scales) {
        typename Isa::Vector factors[Count];
        HX_UNROLL
        for (int s = 0; s < Count; ++s) {
          read_ahead(bytes + s * stride + i);
          Isa::broadcast(factors[s], weights[s] * scales[s * groups_apart]);
        }
        HX_UNROLL
        for (Index j = 0; j < int8_group; j += Isa::lanes) {
          typename Isa::Vector sum, b_part;
          Isa::load(sum, sums + i + j);
          HX_UNROLL
          for (int s = 0; s < Count; ++s) {
            Isa::load(b_part, bytes + s * stride + i + j);
            Isa::multiply_add(sum, factors[s], b_part);
          }
          Isa::store(sums + i + j, sum);
        }
      });
}

/// Whether the traits have what 8-bit weights need.
template <class Isa>
concept ReadsInt8 = requires { &Isa::dot_group; };

}  // namespace hyperexpert::detail::cpu
