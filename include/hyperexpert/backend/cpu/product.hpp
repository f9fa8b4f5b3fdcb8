#pragma once

// Chooses a product's kernel, and shares products among the threads.

#include <algorithm>
#include <cmath>

#include "hyperexpert/backend/cpu/bf16_products.hpp"
#include "hyperexpert/backend/cpu/product_few_rows.hpp"
#include "hyperexpert/backend/cpu/product_packed.hpp"
#include "hyperexpert/backend/cpu/product_portable.hpp"
#include "hyperexpert/backend/cpu/product_streaming.hpp"
#include "hyperexpert/backend/cpu/threads.hpp"

namespace hyperexpert {
namespace detail::cpu {

#if defined(HX_X86) || defined(HX_NEON)
template <class T, class Out>
void tiled_product(const Product<T, Out>& p, const TileKernel& kernel) {
  if (p.m <= kernel.few_rows && !p.a.transposed && p.b.transposed && p.k >= least_dot_depth)
    return few_rows_product(p, kernel);
  PackedProduct<T, Out>::run(p, kernel);
}
#endif

/// A product on the calling thread.
template <class T, class Out>
void serial_product(const Product<T, Out>& p, Rounding rounding) {
  if (p.m <= 0 || p.n <= 0) return;
  const bool streams_b = p.m <= streaming_rows && !p.a.transposed;
#if defined(HX_X86) || defined(HX_NEON)
  if constexpr (!std::same_as<T, double>) {
    if (cpu_isa() != CpuIsa::portable && p.k > 0) {
      if (streams_b) return streaming_product<Packer>(p);
      return tiled_product(p, kernel_for(p.m, p.n, p.k, rounding, static_cast<bool>(p.b.int8)));
    }
  }
#endif
  if (streams_b && !p.b.int8) return streaming_product<Plain<Wide<T>>>(p);
  portable_product(p);
}

/// Weights in 8 bits have lost more than rounding could take. Narrow fp32 products gain little from
/// it, and a router's is one of them.
template <class T, class Out>
Rounding rounding_for(const Product<T, Out>& p, Rounding allowed) {
  if (p.b.int8) return Rounding::by_line;
  return std::same_as<T, float> && smaller(p.n, p.k) < 96 ? Rounding::none : allowed;
}

/// One of `pieces` bands of rows, which have equal shares of c's lower triangle.
template <class T, class Out>
Product<T, Out> band_of(const Product<T, Out>& p, Index piece, Index pieces) {
  const auto top = [&](Index band) {
    const double share = std::sqrt(static_cast<double>(band) / static_cast<double>(pieces));
    return smaller(p.m, round_up(static_cast<Index>(share * static_cast<double>(p.m)), tile_rows));
  };
  return block_of(p, top(piece), top(piece + 1) - top(piece), 0, p.wanted_columns(top(piece + 1)));
}

/// Runs one of `pieces` blocks of c. The blocks are as square as possible, because each packs its
/// own rows of a and columns of b. No sum is split, so no thread waits for another.
template <class T, class Out>
void run_piece(const Product<T, Out>& p, Index piece, Index pieces, Rounding rounding) {
  if (p.reach == 0) return serial_product(band_of(p, piece, pieces), rounding);
  Index down = 1;
  for (Index count = 2; count <= pieces; ++count) {
    if (pieces % count == 0 &&
        p.m / count + p.n * count / pieces < p.m / down + p.n * down / pieces) {
      down = count;
    }
  }
  const Index rows = round_up(ceil_div(p.m, down), tile_rows);
  const Index columns = round_up(ceil_div(p.n, pieces / down), 32);
  const Index row = piece % down * rows;
  const Index column = piece / down * columns;
  if (row < p.m && column < p.n) serial_product(block_of(p, row, rows, column, columns), rounding);
}

}  // namespace detail::cpu

/// One parallel region for the whole list. A product far below a thread's share stays whole,
/// and goes to the thread in whose share its middle falls; a larger one is cut for all threads.
/// Products of a few rows also stay whole where they share out evenly, as a cut breaks b's streams.
template <class T, class Out>
struct Kernel<Products<T, Out>, EigenCpu> {
  static void run(const Products<T, Out>& products) {
    constexpr Index least_work = Index{1} << 18;
    Index total = 0;
    for (const auto& p : products.list) total += work(p);
    const Index threads = detail::cpu::threads_for(total, least_work);
    const auto stays_whole = [&](const auto& p) {
      return 8 * threads * work(p) <= total ||
             (p.m <= detail::cpu::streaming_rows && total % (threads * work(p)) == 0);
    };
    Index whole_total = 1;
    for (const auto& p : products.list) whole_total += stays_whole(p) ? work(p) : 0;

    const auto allowed = detail::cpu::allowed_rounding<T>();
    detail::cpu::parallel_for(threads, [&](Index thread) {
      Index before = 0;
      for (const auto& p : products.list) {
        const auto rounding = detail::cpu::rounding_for(p, allowed);
        if (!stays_whole(p)) {
          detail::cpu::run_piece(p, thread, threads, rounding);
          continue;
        }
        if ((before + work(p) / 2) * threads / whole_total == thread)
          detail::cpu::serial_product(p, rounding);
        before += work(p);
      }
    });
  }

 private:
  /// In multiply-adds. Reading b costs about as much as 16 more rows.
  static Index work(const Product<T, Out>& p) {
    return p.m == 0 ? 0 : (p.m + 16) * p.n * (p.k + 1);
  }
};

}  // namespace hyperexpert
