#pragma once

// The sparse products go code by code, so that each weight comes from memory once. A code's tokens
// lie anywhere in the batch, so the columns are cut into slabs that hold all tokens within the L2
// cache. With a few tokens there is nothing to reuse, and the weights are read where they lie.

#include <algorithm>

#include "hyperexpert/backend/cpu/product_streaming.hpp"
#include "hyperexpert/backend/cpu/sparse_tiles.hpp"
#include "hyperexpert/backend/cpu/threads.hpp"
#include "hyperexpert/core/kernels/sparse_products.hpp"

namespace hyperexpert {
namespace detail::cpu {

/// The codes and the columns that one thread works on.
struct SparseShare {
  Index first_code;
  Index end_code;
  Index first_column;
  Index end_column;
};

inline constexpr Index widest_panel = 64;

inline bool has_few_tokens(const ChosenCodes& chosen) { return chosen.places() <= 2 * chosen.c; }

/// work(share) on each thread. They part the codes if those have results of their own, and
/// otherwise the columns.
template <class Work>
void share_out(const ChosenCodes& chosen, bool by_code, const Work& work) {
  const Index threads = threads_for((chosen.places() + chosen.c) * chosen.r * chosen.d, 1 << 16);
  const auto code = [&](Index thread) -> Index {
    const Index place = chosen.places() * thread / threads;
    return std::lower_bound(chosen.starts, chosen.starts + chosen.c, place) - chosen.starts;
  };
  const auto column = [&](Index thread) {
    return smaller(chosen.d, round_up(chosen.d * thread / threads, widest_panel));
  };
  parallel_for(threads, [&](Index thread) {
    work(by_code ? SparseShare{code(thread), code(thread + 1), 0, chosen.d}
                 : SparseShare{0, chosen.c, column(thread), column(thread + 1)});
  });
}

/// Runs body(Isa{}) in the best instruction set for sums of type A, up to AVX2 unless `Widest`.
template <class A, bool Widest, class Body>
void with_vectors(const Body& body) {
  if constexpr (std::same_as<A, float>) {
#ifdef HX_X86
    if constexpr (Widest) {
      if (cpu_isa() >= CpuIsa::avx512) return Avx512::run([&] { body(Avx512{}); });
    }
    if (cpu_isa() >= CpuIsa::avx2) return Avx2::run([&] { body(Avx2{}); });
#elif defined(HX_NEON)
    if (cpu_isa() != CpuIsa::portable) return Neon::run([&] { body(Neon{}); });
#endif
  }
  Plain<A>::run([&] { body(Plain<A>{}); });
}

/// Copies rows [rows, columns] into [all_rows, width], with zeros around them.
template <class T, class A>
HX_OUTLINE void pad_rows(const T* from, Index stride, Index rows, Index columns, A* to,
                         Index all_rows, Index width) {
  vectorised([=] {
    for (Index row = 0; row < all_rows; ++row) {
      A* out = to + row * width;
      const Index count = row < rows ? columns : 0;
      Team::for_each(count, [=](Index i) { out[i] = static_cast<A>(from[row * stride + i]); });
      std::fill(out + count, out + width, A{});
    }
  });
}

/// to[rows, columns] = sums[rows, columns of width] + addend, which is optional.
template <class T>
HX_OUTLINE void store_rows(Wide<T>* sums, Index width, Index rows, Index columns, const T* addend,
                           T* to, Index stride) {
  finish(Product<T>{.m = rows, .n = columns, .c = to, .c_stride = stride, .addend = addend}, sums,
         width);
}

/// Some columns of all tokens, side by side as values of type A.
template <class T, class A = Wide<T>>
struct Slab {
  static constexpr Index most_bytes = Index{512} << 10;  // half of an L2 cache

  const ChosenCodes& chosen;
  SparseShare share;
  Index column;
  Index columns;
  Index width;  // with padding
  A* rows;      // [chosen.tokens + code_rows, width]

  /// f(slab) for each slab of the share's columns.
  template <class F>
  static void each(const ChosenCodes& chosen, const SparseShare& share, const F& f) {
    const Index all = share.end_column - share.first_column;
    if (all == 0) return;
    const Index fitting = most_bytes / Index{sizeof(A)} / std::max<Index>(chosen.tokens, 1);
    const Index panels =
        std::clamp<Index>(fitting / widest_panel, 1, has_few_tokens(chosen) ? 64 : 8);
    const Index step = even_blocks(all, panels * widest_panel, widest_panel);
    A* rows = thread_scratch<SparseShare, A>((chosen.tokens + code_rows) * step);
    for (Index column = share.first_column; column < share.end_column; column += step) {
      const Index columns = smaller(step, share.end_column - column);
      f(Slab{chosen, share, column, columns, round_up(columns, widest_panel), rows});
    }
  }

  /// With no x, zeros.
  void load(const T* x) const {
    const Index given = x != nullptr ? chosen.tokens : 0;
    pad_rows(x != nullptr ? x + column : x, chosen.d, given, columns, rows, chosen.tokens, width);
  }

  /// f(tile, where its weights start, where its values start) for each code and each group of its
  /// rows. `weights` is what to prefetch.
  template <class F>
  void each_tile(const T* weights, const F& f) const {
    constexpr Index bytes = sizeof(T);
    for (Index j = 0; j < chosen.r; j += code_rows) {
      const Index group = smaller(code_rows, chosen.r - j);
      for (Index code = share.first_code; code < share.end_code; ++code) {
        const Index place = chosen.starts[code];
        const Lookahead ahead{weights + chosen.row(smaller(code + 1, chosen.c - 1), j) + column,
                              chosen.row(0, 1) * bytes, group, columns * bytes};
        f(CodeTile<A>{width, rows, rows + chosen.tokens * width, group, chosen.token_at + place,
                      chosen.starts[code + 1] - place, chosen.r, ahead},
          chosen.row(code, j) + column, place * chosen.r + j);
      }
    }
  }

  void load_weights(const CodeTile<A>& tile, const T* from) const {
    pad_rows(from, chosen.row(0, 1), tile.rows, columns, tile.weights, code_rows, width);
  }
};

/// The hardware cannot guess which code comes next, so while one is read, this asks for the next.
struct ReadNextCode {
  std::size_t bytes;

  HX_INLINE void operator()(const void* at) const { prefetch_past<CacheLevel::l2>(at, bytes); }
};

/// f(token, where the weights start, where the values start, rows, read_ahead) for each choice and
/// each group of its code's rows, whose count is a type: four streams keep memory busier than one.
template <class T, class F>
HX_INLINE void each_choice(const ChosenCodes& chosen, const SparseShare& share, const F& f) {
  for (Index code = share.first_code, next = 0; code < share.end_code; code = next) {
    next = code + 1;
    while (next < share.end_code && chosen.starts[next] == chosen.starts[next + 1]) ++next;
    const ReadNextCode ahead{static_cast<std::size_t>(chosen.row(next - code, 0)) * sizeof(T)};
    for (Index place = chosen.starts[code]; place < chosen.starts[code + 1]; ++place) {
      const auto visit = [&](Index j, auto rows) {
        f(chosen.token_at[place], chosen.row(code, j), place * chosen.r + j, rows, ahead);
      };
      Index j = 0;
      for (; j + streams <= chosen.r; j += streams)
        visit(j, std::integral_constant<int, streams>{});
      for (; j < chosen.r; ++j) visit(j, std::integral_constant<int, 1>{});
    }
  }
}

// The tiles work on wide values, so float and bfloat16 share these three.

template <class A>
HX_OUTLINE void run_dots(const CodeTile<A>& tile, A* values) {
  with_vectors<A, true>([&]<class Isa>(Isa /*tag*/) { tile_dots<Isa>(tile, values); });
}

template <class A>
HX_OUTLINE void run_sums(const CodeTile<A>& tile, const A* values) {
  with_vectors<A, true>([&]<class Isa>(Isa /*tag*/) { tile_sums<Isa>(tile, values); });
}

template <class A>
HX_OUTLINE void run_gradient(const CodeTile<A>& tile, const A* values) {
  with_vectors<A, true>([&]<class Isa>(Isa /*tag*/) { tile_gradient<Isa>(tile, values); });
}

#ifdef HX_X86
/// Two neighbouring bfloat16 are one word to the instruction that multiplies both at once.
HX_OUTLINE void run_dots(const CodeTile<bfloat16>& tile, float* values) {
  const auto words = [](bfloat16* pairs) { return reinterpret_cast<float*>(pairs); };
  const CodeTile<float> paired{tile.width / 2, words(tile.slab), words(tile.weights),
                               tile.rows,      tile.tokens,      tile.count,
                               tile.r,         tile.ahead};
  Avx512Bf16::run([&] { tile_dots<Avx512Bf16>(paired, values); });
}
#endif

}  // namespace detail::cpu

template <class T>
struct Kernel<detail::SparseDots<T>, EigenCpu> {
  static void run(const detail::SparseDots<T>& op) {
    namespace cpu = detail::cpu;
    const detail::ChosenCodes& chosen = op.chosen;
    cpu::share_out(chosen, true, [&](const cpu::SparseShare& share) {
      std::fill(op.values + chosen.starts[share.first_code] * chosen.r,
                op.values + chosen.starts[share.end_code] * chosen.r, Wide<T>{0});
      if (cpu::has_few_tokens(chosen)) return stream(op, share);
#ifdef HX_X86
      if constexpr (std::same_as<T, bfloat16>) {
        if (cpu_isa() == CpuIsa::avx512_bf16) return by_slab<bfloat16>(op, share);
      }
#endif
      by_slab<Wide<T>>(op, share);
    });
  }

 private:
  template <class A>
  static void by_slab(const detail::SparseDots<T>& op, const detail::cpu::SparseShare& share) {
    namespace cpu = detail::cpu;
    cpu::Slab<T, A>::each(op.chosen, share, [&](const cpu::Slab<T, A>& slab) {
      slab.load(op.x);
      slab.each_tile(op.weights, [&](const auto& tile, Index weights, Index values) {
        if (tile.count == 0) return;
        slab.load_weights(tile, op.weights + weights);
        cpu::run_dots(tile, op.values + values);
      });
    });
  }

  static void stream(const detail::SparseDots<T>& op, const detail::cpu::SparseShare& share) {
    namespace cpu = detail::cpu;
    const detail::ChosenCodes& chosen = op.chosen;
    cpu::with_vectors<Wide<T>, false>([&]<class Isa>(Isa /*tag*/) {
      const auto add = [&](Index token, Index weights, Index values, auto rows, auto ahead) {
        cpu::add_dots<Isa, decltype(rows)::value>(op.x + token * chosen.d, op.weights + weights,
                                                  chosen.row(0, 1), chosen.d, op.values + values, 1,
                                                  ahead);
      };
      cpu::each_choice<T>(chosen, share, add);
    });
  }
};

template <class T>
struct Kernel<detail::SparseSums<T>, EigenCpu> {
  static void run(const detail::SparseSums<T>& op) {
    namespace cpu = detail::cpu;
    const detail::ChosenCodes& chosen = op.chosen;
    cpu::share_out(chosen, false, [&](const cpu::SparseShare& share) {
      cpu::Slab<T>::each(chosen, share, [&](const cpu::Slab<T>& slab) {
        slab.load(nullptr);
        if (cpu::has_few_tokens(chosen)) {
          stream(op, slab);
        } else {
          slab.each_tile(op.weights, [&](const auto& tile, Index weights, Index values) {
            if (tile.count == 0) return;
            slab.load_weights(tile, op.weights + weights);
            cpu::run_sums(tile, op.values + values);
          });
        }
        cpu::store_rows(slab.rows, slab.width, chosen.tokens, slab.columns,
                        op.addend != nullptr ? op.addend + slab.column : nullptr,
                        op.y + slab.column, chosen.d);
      });
    });
  }

 private:
  static void stream(const detail::SparseSums<T>& op, const detail::cpu::Slab<T>& slab) {
    namespace cpu = detail::cpu;
    cpu::with_vectors<Wide<T>, false>([&]<class Isa>(Isa /*tag*/) {
      const auto add = [&](Index token, Index weights, Index values, auto rows, auto ahead) {
        cpu::add_scaled_rows<Isa, decltype(rows)::value>(
            op.values + values, 1, op.weights + weights + slab.column, op.chosen.row(0, 1),
            slab.columns, slab.rows + token * slab.width, ahead);
      };
      cpu::each_choice<T>(op.chosen, slab.share, add);
    });
  }
};

template <class T>
struct Kernel<detail::SparseGradient<T>, EigenCpu> {
  static void run(const detail::SparseGradient<T>& op) {
    namespace cpu = detail::cpu;
    const detail::ChosenCodes& chosen = op.chosen;
    cpu::share_out(chosen, false, [&](const cpu::SparseShare& share) {
      cpu::Slab<T>::each(chosen, share, [&](const cpu::Slab<T>& slab) {
        slab.load(op.x);
        slab.each_tile(op.gradient.data, [&](const auto& tile, Index weights, Index values) {
          cpu::run_gradient(tile, op.values + values);
          T* to = op.gradient.data + weights;
          cpu::store_rows(tile.weights, slab.width, tile.rows, slab.columns,
                          op.gradient.accumulate ? to : nullptr, to, chosen.row(0, 1));
        });
      });
    });
  }
};

}  // namespace hyperexpert
