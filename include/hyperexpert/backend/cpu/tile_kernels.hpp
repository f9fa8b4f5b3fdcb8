#pragma once

// Which traits a product runs on. Packing and blocking see them as run-time values, and so are
// compiled once for all instruction sets.

#include "hyperexpert/backend/cpu/bf16_products.hpp"
#include "hyperexpert/backend/cpu/dot_kernel.hpp"
#include "hyperexpert/backend/cpu/fixed_point.hpp"
#include "hyperexpert/backend/cpu/fixed_vectors.hpp"
#include "hyperexpert/backend/cpu/product_parts.hpp"

#if defined(HX_X86) || defined(HX_NEON)

namespace hyperexpert::detail::cpu {

/// The most words along k that a tile sums at a time.
inline constexpr Index max_words = 512;

struct TileKernel {
  Word word;
  Index lanes;
  Index panel_width;
  Index block_columns;
  Index few_rows;  // up to which dots beat transposing b; wider vectors take longer to total
  void (*multiply_strip)(const Strip&);
  void (*multiply_dots)(const Dots<float>&);

  Index words(Index depth) const { return word == Word::single ? depth : ceil_div(depth, 2); }

  Index most_depth() const {
    if (word == Word::fixed_pair) return most_fixed_depth;
    return word == Word::single ? max_words : 2 * max_words;
  }
  Index block_depth(Index k) const { return even_blocks(k, most_depth(), 32); }
};

template <class Isa>
inline constexpr TileKernel tile_kernel{Isa::word,
                                        Isa::lanes,
                                        Index{Isa::tile_vectors} * Isa::lanes,
                                        Isa::block_columns,
                                        Isa::lanes > 8 ? 24 : 48,
                                        multiply_strip<Isa>,
                                        multiply_dots<Isa, float>};

/// For c[m, n] of depth k, on any instruction set but the portable one.
HX_OUTLINE const TileKernel& kernel_for(Index m, Index n, Index k, Rounding rounding,
                                        [[maybe_unused]] bool b_is_int8) {
  const CpuIsa isa = cpu_isa();
#ifdef HX_X86
  if (isa == CpuIsa::avx512_bf16 && rounding != Rounding::none && !b_is_int8)
    return tile_kernel<Avx512Bf16>;
  // Scaling an element of a or b costs about what 14 multiply-adds save.
  if (rounding == Rounding::by_line && (b_is_int8 || (k >= 32 && m * n >= 14 * (m + n)))) {
    if (isa >= CpuIsa::avx512_vnni) return tile_kernel<Avx512Vnni>;
    if (isa == CpuIsa::avx512) return tile_kernel<Avx512Fixed>;
    return isa == CpuIsa::avx_vnni ? tile_kernel<AvxVnni> : tile_kernel<Avx2Fixed>;
  }
  return isa >= CpuIsa::avx512 ? tile_kernel<Avx512> : tile_kernel<Avx2>;
#else
  static_cast<void>(m + n + k);
  const bool pairs = isa == CpuIsa::neon_bf16 && rounding != Rounding::none;
  return pairs ? tile_kernel<NeonBf16> : tile_kernel<Neon>;
#endif
}

}  // namespace hyperexpert::detail::cpu

#endif
