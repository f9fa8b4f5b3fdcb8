#pragma once

// The sparse products go code by code, so that each weight comes from memory once. A code's tokens
// lie anywhere in the batch, so the columns are cut into slabs that hold all tokens within the L2
// cache. With a few tokens there is nothing to reuse, and the weights are read where they lie.

#include <algorithm>

#include "hyperexpert/backend/cpu/pack_lines.hpp"
#include "hyperexpert/backend/cpu/sparse_tiles.hpp"
#include "hyperexpert/backend/cpu/streamed_rows.hpp"
#include "hyperexpert/backend/cpu/threads.hpp"
#include "hyperexpert/backend/cpu/tile_kernels.hpp"
#include "hyperexpert/backend/cpu/widen_rows.hpp"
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
template <class T>
HX_OUTLINE void pad_rows(WeightPointer<T> from, Index stride, Index rows, Index columns,
                         Wide<T>* to, Index all_rows, Index width) {
  widen_rows(from, stride, rows, columns, to, width);
  std::fill(to + rows * width, to + all_rows * width, Wide<T>{});
}

/// to[rows, columns] = sums[rows, columns of width] + addend, which is optional.
template <class T>
HX_OUTLINE void store_rows(Wide<T>* sums, Index width, Index rows, Index columns, const T* addend,
                           T* to, Index stride) {
  finish(Product<T>{.m = rows, .n = columns, .c = to, .c_stride = stride, .addend = addend}, sums,
         width);
}

/// Some columns of all tokens, side by side.
template <class T>
struct Slab {
  using A = Wide<T>;
  static constexpr Index most_bytes = Index{512} << 10;  // half of an L2 cache

  const ChosenCodes& chosen;
  SparseShare share;
  Index column;
  Index columns;
  Index width;  // with padding
  A* rows;      // [chosen.tokens + code_rows, width], and then room for a scale for each

  /// f(slab) for each slab of the share's columns, of which `per_word` take the room of one A.
  template <class F>
  static void each(const ChosenCodes& chosen, const SparseShare& share, const F& f,
                   Index most_panels = 8, Index per_word = 1) {
    const Index all = share.end_column - share.first_column;
    if (all == 0) return;
    const Index fitting =
        per_word * most_bytes / Index{sizeof(A)} / std::max<Index>(chosen.tokens, 1);
    const Index panels = std::clamp<Index>(fitting / widest_panel, 1, most_panels);
    const Index step = even_blocks(all, panels * widest_panel, widest_panel);
    A* rows = thread_scratch<SparseShare, A>((chosen.tokens + code_rows) * (step + 1));
    for (Index column = share.first_column; column < share.end_column; column += step) {
      const Index columns = smaller(step, share.end_column - column);
      f(Slab{chosen, share, column, columns, round_up(columns, widest_panel), rows});
    }
  }

  /// With no x, zeros.
  void load(const T* x) const {
    const Index given = x != nullptr ? chosen.tokens : 0;
    pad_rows<T>(x != nullptr ? x + column : x, chosen.d, given, columns, rows, chosen.tokens,
                width);
  }

  /// f(tile, where its weights start, where its values start) for each code and each group of its
  /// rows. `weights` is what to prefetch.
  template <class F>
  void each_tile(WeightPointer<T> weights, const F& f) const {
    const Index bytes = weights.element_bytes();
    for (Index j = 0; j < chosen.r; j += code_rows) {
      const Index group = smaller(code_rows, chosen.r - j);
      for (Index code = share.first_code; code < share.end_code; ++code) {
        const Index place = chosen.starts[code];
        const Lookahead ahead{
            (weights + (chosen.row(smaller(code + 1, chosen.c - 1), j) + column)).address(),
            chosen.row(0, 1) * bytes, group, columns * bytes};
        f(CodeTile<A>{width, rows, rows + chosen.tokens * width, group, chosen.token_at + place,
                      chosen.starts[code + 1] - place, chosen.r, ahead},
          chosen.row(code, j) + column, place * chosen.r + j);
      }
    }
  }

  void load_weights(const CodeTile<A>& tile, WeightPointer<T> from) const {
    pad_rows(from, chosen.row(0, 1), tile.rows, columns, tile.weights, code_rows, width);
  }
};

/// The hardware cannot guess which code comes next, so while one is read, this asks for the next.
struct ReadNextCode {
  std::size_t bytes;

  HX_INLINE void operator()(const void* at) const { prefetch_past<CacheLevel::l2>(at, bytes); }
};

/// f(token, its weights, where the values start, rows, read_ahead) for each choice and each group
/// of its code's rows, whose count is a type: four streams keep memory busier than one.
template <class Pointer, class F>
HX_INLINE void each_choice(const ChosenCodes& chosen, const SparseShare& share, Pointer weights,
                           const F& f) {
  Index bytes = 1;
  if constexpr (std::is_pointer_v<Pointer>) bytes = sizeof *weights;
  const bool side_by_side = bytes > 1 || chosen.row(0, 1) % int8_group == 0;
  for (Index code = share.first_code, next = 0; code < share.end_code; code = next) {
    next = code + 1;
    while (next < share.end_code && chosen.starts[next] == chosen.starts[next + 1]) ++next;
    const ReadNextCode ahead{static_cast<std::size_t>(chosen.row(next - code, 0) * bytes)};
    for (Index place = chosen.starts[code]; place < chosen.starts[code + 1]; ++place) {
      const auto visit = [&](Index j, auto rows) {
        f(chosen.token_at[place], weights + chosen.row(code, j), place * chosen.r + j, rows, ahead);
      };
      Index j = 0;
      for (; side_by_side && j + streams <= chosen.r; j += streams)
        visit(j, std::integral_constant<int, streams>{});
      for (; j < chosen.r; ++j) visit(j, std::integral_constant<int, 1>{});
    }
  }
}

/// Whether weights are read where they lie. The plain traits cannot read 8 bits.
template <class T>
bool streams_weights(const ChosenCodes& chosen, const WeightPointer<T>& weights) {
  return has_few_tokens(chosen) &&
         (!weights.int8 || (!std::same_as<T, double> && cpu_isa() != CpuIsa::portable));
}

// The tiles work on wide values, so float and bfloat16 share these two.

template <class A>
HX_OUTLINE void run_sums(const CodeTile<A>& tile, const A* values) {
  with_vectors<A, true>([&]<class Isa>(Isa /*tag*/) { tile_sums<Isa>(tile, values); });
}

template <class A>
HX_OUTLINE void run_gradient(const CodeTile<A>& tile, const A* values) {
  with_vectors<A, true>([&]<class Isa>(Isa /*tag*/) { tile_gradient<Isa>(tile, values); });
}

}  // namespace detail::cpu

template <class T>
struct Kernel<detail::SparseDots<T>, EigenCpu> {
  static void run(const detail::SparseDots<T>& op) {
    namespace cpu = detail::cpu;
    const detail::ChosenCodes& chosen = op.chosen;
    [[maybe_unused]] const auto rounding =
        op.weights.int8 ? cpu::Rounding::by_line : cpu::allowed_rounding<T>();
    cpu::share_out(chosen, true, [&](const cpu::SparseShare& share) {
      std::fill(op.values + chosen.starts[share.first_code] * chosen.r,
                op.values + chosen.starts[share.end_code] * chosen.r, Wide<T>{0});
      if (cpu::streams_weights(chosen, op.weights)) return stream(op, share);
#if defined(HX_X86) || defined(HX_NEON)
      if constexpr (!std::same_as<T, double>) {
        if (cpu_isa() != CpuIsa::portable) {
          return in_words(op, share,
                          cpu::kernel_for(chosen.places() / chosen.c, chosen.r * chosen.c, chosen.d,
                                          rounding, static_cast<bool>(op.weights.int8)));
        }
      }
#endif
      cpu::Slab<T>::each(chosen, share, [&](const cpu::Slab<T>& slab) {
        slab.load(op.x);
        slab.each_tile(op.weights, [&](const auto& tile, Index weights, Index values) {
          if (tile.count == 0) return;
          slab.load_weights(tile, op.weights + weights);
          cpu::multiply_dots<cpu::Plain<Wide<T>>, Wide<T>>({{slab.rows, slab.width},
                                                            tile.tokens,
                                                            tile.count,
                                                            {tile.weights, slab.width},
                                                            tile.rows,
                                                            slab.width,
                                                            op.values + values,
                                                            chosen.r,
                                                            tile.ahead});
        });
      });
    });
  }

 private:
#if defined(HX_X86) || defined(HX_NEON)
  static void in_words(const detail::SparseDots<T>& op, const detail::cpu::SparseShare& share,
                       const detail::cpu::TileKernel& kernel) {
    namespace cpu = detail::cpu;
    const detail::ChosenCodes& chosen = op.chosen;
    const auto multiply = [&](const cpu::Slab<T>& slab) {
      const Index width = kernel.words(slab.width);
      float* scales = slab.rows + (chosen.tokens + cpu::code_rows) * slab.width;
      cpu::WordRows<float> x{slab.rows, width, scales};
      if (kernel.word == cpu::Word::single) {
        slab.load(op.x);
      } else {
        const cpu::Lines<T> tokens{op.x + slab.column, chosen.d, true, chosen.tokens, slab.columns};
        x = word_rows(kernel.word, tokens, width, slab.rows, width, scales, 4);
      }
      slab.each_tile(op.weights, [&](const auto& tile, Index weights, Index values) {
        if (tile.count == 0) return;
        const cpu::Lines<T> own{op.weights + weights, chosen.row(0, 1), true, tile.rows,
                                slab.columns};
        const auto rows =
            word_rows(kernel.word, own, width, tile.weights, width, scales + chosen.tokens, 0);
        // Named, because nvcc garbles a braced argument here.
        const cpu::Dots<float> dots{x,     tile.tokens,        tile.count, rows,      tile.rows,
                                    width, op.values + values, chosen.r,   tile.ahead};
        kernel.multiply_dots(dots);
      });
    };
    cpu::Slab<T>::each(chosen, share, multiply, 8, kernel.word == cpu::Word::single ? 1 : 2);
  }
#endif

  static void stream(const detail::SparseDots<T>& op, const detail::cpu::SparseShare& share) {
    namespace cpu = detail::cpu;
    const detail::ChosenCodes& chosen = op.chosen;
    cpu::with_vectors<Wide<T>, false>([&]<class Isa>(Isa /*tag*/) {
      const auto add_all = [&](auto all_weights, const auto& x_of) {
        const auto add = [&](Index token, auto weights, Index values, auto rows, auto ahead) {
          cpu::add_dots<Isa, decltype(rows)::value>(x_of(token), weights, chosen.row(0, 1),
                                                    chosen.d, op.values + values, 1, ahead);
        };
        cpu::each_choice(chosen, share, all_weights, add);
      };
      if (!op.weights.int8) {
        add_all(op.weights.data, [&](Index token) { return op.x + token * chosen.d; });
      } else if constexpr (cpu::ReadsInt8<Isa>) {
        const cpu::FixedRows<T> x(op.x, chosen.d, chosen.tokens, chosen.d);
        add_all(op.weights.int8, [&](Index token) { return x[token]; });
      }
    });
  }
};

template <class T>
struct Kernel<detail::SparseSums<T>, EigenCpu> {
  static void run(const detail::SparseSums<T>& op) {
    namespace cpu = detail::cpu;
    const detail::ChosenCodes& chosen = op.chosen;
    const bool streams = cpu::streams_weights(chosen, op.weights);
    cpu::share_out(chosen, false, [&](const cpu::SparseShare& share) {
      const auto sum = [&](const cpu::Slab<T>& slab) {
        slab.load(nullptr);
        if (streams) {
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
      };
      cpu::Slab<T>::each(chosen, share, sum, streams ? 64 : 8);
    });
  }

 private:
  static void stream(const detail::SparseSums<T>& op, const detail::cpu::Slab<T>& slab) {
    namespace cpu = detail::cpu;
    cpu::with_vectors<Wide<T>, false>([&]<class Isa>(Isa /*tag*/) {
      const auto add = [&](Index token, auto weights, Index values, auto rows, auto ahead) {
        cpu::add_scaled_rows<Isa, decltype(rows)::value>(
            op.values + values, 1, weights + slab.column, op.chosen.row(0, 1), slab.columns,
            slab.rows + token * slab.width, ahead);
      };
      if (!op.weights.int8) {
        cpu::each_choice(op.chosen, slab.share, op.weights.data, add);
      } else if constexpr (cpu::ReadsInt8<Isa>) {
        cpu::each_choice(op.chosen, slab.share, op.weights.int8, add);
      }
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
