#pragma once

// Chooses a product's kernel, and shares products among the threads.

#include <algorithm>
#include <cmath>
#include <utility>

#include "hyperexpert/backend/cpu/product_packed.hpp"
#include "hyperexpert/backend/cpu/product_portable.hpp"
#include "hyperexpert/backend/cpu/product_streaming.hpp"
#include "hyperexpert/backend/cpu/threads.hpp"

namespace hyperexpert {
namespace detail::cpu {

/// A product on the calling thread.
template <class T, class Out>
void serial_product(const Product<T, Out>& p) {
  if (p.m <= 0 || p.n <= 0) return;
  const bool few_rows = p.m <= streaming_rows && !p.a.transposed;
#ifdef HX_X86
  if constexpr (!std::same_as<T, double>) {
    const CpuIsa isa = cpu_isa();
    if (isa != CpuIsa::portable && p.k > 0) {
      if (few_rows) return streaming_product<Avx2>(p);
      if constexpr (std::same_as<T, bfloat16>) {
        if (isa == CpuIsa::avx512_bf16) return PackedProduct<Avx512Bf16, T, Out>::run(p);
      }
      if (isa == CpuIsa::avx2) return PackedProduct<Avx2, T, Out>::run(p);
      return PackedProduct<Avx512, T, Out>::run(p);
    }
  }
#elif defined(HX_NEON)
  if constexpr (!std::same_as<T, double>) {
    const CpuIsa isa = cpu_isa();
    if (isa != CpuIsa::portable && p.k > 0) {
      if (few_rows) return streaming_product<Neon>(p);
      if constexpr (std::same_as<T, bfloat16>) {
        if (isa == CpuIsa::neon_bf16) return PackedProduct<NeonBf16, T, Out>::run(p);
      }
      return PackedProduct<Neon, T, Out>::run(p);
    }
  }
#endif
  if (few_rows) return streaming_product<Plain<Wide<T>>>(p);
  portable_product(p);
}

template <class T, class Out>
using SerialProduct = void (*)(const Product<T, Out>&);

/// While it lives, the large fp32 products that this thread asks for go to another kernel or, with
/// a null, to the usual one. So only a program that names a kernel has to compile it.
class LargeFloatProducts {
 public:
  explicit LargeFloatProducts(SerialProduct<float, float> kernel)
      : before_(std::exchange(chosen(), kernel)) {}
  ~LargeFloatProducts() { chosen() = before_; }
  LargeFloatProducts(const LargeFloatProducts&) = delete;
  LargeFloatProducts& operator=(const LargeFloatProducts&) = delete;

  static SerialProduct<float, float>& chosen() {
    thread_local SerialProduct<float, float> kernel = nullptr;
    return kernel;
  }

 private:
  SerialProduct<float, float> before_;
};

template <class T, class Out>
SerialProduct<T, Out> kernel_for(const Product<T, Out>& p, SerialProduct<float, float> large) {
  if constexpr (std::same_as<T, float>) {
    if (large != nullptr && p.m > streaming_rows && smaller(p.n, p.k) >= 96) return large;
  }
  return serial_product<T, Out>;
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
void run_piece(const Product<T, Out>& p, Index piece, Index pieces, SerialProduct<T, Out> kernel) {
  if (p.reach == 0) return kernel(band_of(p, piece, pieces));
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
  if (row < p.m && column < p.n) kernel(block_of(p, row, rows, column, columns));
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

    const auto large = detail::cpu::LargeFloatProducts::chosen();
    detail::cpu::parallel_for(threads, [&](Index thread) {
      Index before = 0;
      for (const auto& p : products.list) {
        const auto kernel = detail::cpu::kernel_for(p, large);
        if (!stays_whole(p)) {
          detail::cpu::run_piece(p, thread, threads, kernel);
          continue;
        }
        if ((before + work(p) / 2) * threads / whole_total == thread) kernel(p);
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
