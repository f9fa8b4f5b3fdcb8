#pragma once

// Tiled causal attention, a head to a thread. The forward keeps a running softmax over the key
// tiles, and the backward recomputes each tile's weights, as FlashAttention does (Dao et al.).

#include <algorithm>
#include <cmath>

#include "hyperexpert/backend/cpu/product.hpp"

namespace hyperexpert {
namespace detail::cpu {

/// One head of one sequence.
template <class T>
class AttentionHead {
  using A = Wide<T>;

 public:
  AttentionHead(const Attention<T>& op, Index head, Rounding rounding)
      : op_(op),
        rounding_(rounding),
        dim_(op.head_dim),
        stride_(op.heads * dim_),
        key_stride_(op.key_heads() * dim_),
        sequence_(head / op.heads),
        first_row_(head * op.queries),
        query_base_(op.query_offset(head)),
        key_base_(op.key_offset(head)),
        scale_(static_cast<A>(op.scale)),
        scores_(thread_scratch<AttentionHead, A>(2 * tile_size + query_tile * dim_)),
        weights_(thread_scratch<Attention<T>, T>(2 * tile_size)) {}

  void forward() const {
    A* out = scores_ + tile_size;  // [query_tile, dim]
    for (Index top = 0, rows = 0; top < op_.queries; top += rows) {
      rows = rows_from(top);
      A highest[query_tile];
      A total[query_tile];
      std::fill_n(highest, rows, -infinity<A>);
      std::fill_n(total, rows, A{0});
      std::fill_n(out, rows * dim_, A{0});

      for_each_tile(top, rows, [&](const Tile& tile) {
        dots(tile, op_.q, op_.k, scores_);
        vectorised([&] {
          for (Index row = 0; row < rows; ++row) {
            const A rescale = softmax_row(tile, row, highest[row], total[row]);
            A* sum = out + row * dim_;
            if (follows_another(tile)) Team::for_each(dim_, [=](Index i) { sum[i] *= rescale; });
          }
        });
        // A channel's scale would cover later tokens' values, and so let them show in this one's.
        add_to_queries(tile, weights_, op_.v, out, std::min(rounding_, Rounding::by_element));
      });

      for (Index row = 0; row < rows; ++row) {
        op_.log_sum[first_row_ + top + row] = scale_ * highest[row] + std::log(total[row]);
        total[row] = 1 / total[row];
      }
      write({op_.out}, query_base_ + top * stride_, stride_, out, rows, total);
    }
  }

  /// Writes dq, and adds to its group's sums of dk and dv, [2, keys, dim].
  void backward(const AttentionGradient<T>& gradient, A* sums) const {
    A* dq = scores_ + 2 * tile_size;  // [query_tile, dim]
    A* dk = sums;
    A* dv = dk + op_.keys * dim_;
    for (Index top = 0, rows = 0; top < op_.queries; top += rows) {
      rows = rows_from(top);
      std::fill_n(dq, rows * dim_, A{0});
      for_each_tile(top, rows, [&](const Tile& tile) {
        dots(tile, op_.q, op_.k, scores_);
        dots(tile, gradient.d_out, op_.v, scores_ + tile_size);
        vectorised([&] {
          for (Index row = 0; row < rows; ++row) softmax_row_backward(tile, row, gradient.d_out);
        });
        add_to_keys(tile, weights_, gradient.d_out, dv);
        add_to_keys(tile, weights_ + tile_size, op_.q, dk);
        add_to_queries(tile, weights_ + tile_size, op_.k, dq, rounding_);
      });
      write(gradient.dq, query_base_ + top * stride_, stride_, dq, rows);
    }
  }

  /// Once all of the group's heads are in the sums.
  void write_sums(const AttentionGradient<T>& gradient, const A* sums) const {
    write(gradient.dk, key_base_, key_stride_, sums, op_.keys);
    write(gradient.dv, key_base_, key_stride_, sums + op_.keys * dim_, op_.keys);
  }

 private:
  static constexpr Index query_tile = 64;
  static constexpr Index key_tile = 256;
  static_assert(query_tile <= key_tile, "every query must see a key in its first tile");
  static constexpr Index tile_size = query_tile * key_tile;

  /// Queries from `top` against keys from `left`. Its rows are `width` apart, in whole vectors.
  struct Tile {
    Index top;
    Index rows;
    Index left;
    Index columns;
    Index width;
  };

  /// A tile of queries ends with its example, so no work goes to another example's keys.
  Index rows_from(Index top) const {
    const Index most = smaller(query_tile, op_.queries - top);
    if (op_.positions == nullptr) return most;
    const std::int32_t* own = op_.positions + sequence_ * op_.queries + top;
    Index rows = 1;
    while (rows < most && own[rows] == own[0] + rows) ++rows;
    return rows;
  }

  bool follows_another(const Tile& tile) const {
    return tile.left > op_.first_key(sequence_, tile.top);
  }

  template <class F>
  void for_each_tile(Index top, Index rows, const F& f) const {
    const Index seen = op_.end_key(top + rows - 1);
    for (Index left = op_.first_key(sequence_, top); left < seen; left += key_tile) {
      const Index columns = smaller(key_tile, seen - left);
      f(Tile{top, rows, left, columns, round_up(columns, Team::lanes)});
    }
  }

  Factor<T> at_queries(const Tile& tile, const T* data) const {
    return matrix(data + query_base_ + tile.top * stride_, stride_);
  }
  const T* at_keys(const Tile& tile, const T* data) const {
    return data + key_base_ + tile.left * key_stride_;
  }

  void dots(const Tile& tile, const T* queries, const T* keys, A* out) const {
    serial_product(Product<T, A>{tile.rows, tile.columns, dim_, at_queries(tile, queries),
                                 transposed(at_keys(tile, keys), key_stride_), out, tile.width},
                   rounding_);
  }

  void add_to_queries(const Tile& tile, const T* weights, const T* keys, A* sums,
                      Rounding rounding) const {
    serial_product(Product<T, A>{tile.rows, dim_, tile.columns, matrix(weights, tile.width),
                                 matrix(at_keys(tile, keys), key_stride_), sums, dim_, sums},
                   rounding);
  }

  void add_to_keys(const Tile& tile, const T* weights, const T* queries, A* all_sums) const {
    A* sums = all_sums + tile.left * dim_;
    serial_product(Product<T, A>{tile.columns, dim_, tile.rows, transposed(weights, tile.width),
                                 at_queries(tile, queries), sums, dim_, sums},
                   rounding_);
  }

  /// Sets a row's entries for the keys that it cannot see. Returns how many entries to work on:
  /// up to the last that it sees, in whole vectors.
  template <class U>
  HX_INLINE Index hide(const Tile& tile, Index row, U* entries, U value) const {
    const auto column = [&](Index key) {
      return std::clamp<Index>(key - tile.left, 0, tile.columns);
    };
    const Index seen = column(op_.end_key(tile.top + row));
    std::fill_n(entries, column(op_.first_key(sequence_, tile.top + row)), value);
    std::fill(entries + seen, entries + tile.width, value);
    return round_up(seen, Team::lanes);
  }

  /// Adds a row of scores to its running softmax. Returns the factor by which earlier sums shrink.
  HX_INLINE A softmax_row(const Tile& tile, Index row, A& highest, A& total) const {
    A* scores = scores_ + row * tile.width;
    T* weights = weights_ + row * tile.width;
    const Index count = hide(tile, row, scores, -infinity<A>);
    const A scale = scale_;
    const A top = std::max(highest, Team::max(count, [=](Index i) { return scores[i]; }));
    const A rescale = follows_another(tile) ? exponential(scale * (highest - top)) : 0;
    highest = top;
    total = total * rescale + Team::sum(count, [=](Index i) {
              return scores[i] = exponential(scale * (scores[i] - top));
            });

    if (op_.mask.drops()) {
      const DropoutMask mask = op_.mask;
      const Index mask_row = first_row_ + tile.top + row;
      const Index left = tile.left;
      Team::for_each(count, [=](Index i) { scores[i] *= mask.factor<A>(mask_row, left + i); });
    }
    Team::for_each(count, [=](Index i) { weights[i] = static_cast<T>(scores[i]); });
    std::fill(weights + count, weights + tile.width, T{});
    return rescale;
  }

  /// With p the softmax and f the mask: the weights are p f, and d score = p (f dw − d_out · out).
  HX_INLINE void softmax_row_backward(const Tile& tile, Index row, const T* all_d_out) const {
    const Index query = query_base_ + (tile.top + row) * stride_;
    const T* d_out = all_d_out + query;
    const T* out = op_.out + query;
    const A delta = Team::sum(dim_, [=](Index i) { return widen(d_out[i]) * widen(out[i]); });

    A* scores = scores_ + row * tile.width;
    A* d_weights = scores + tile_size;
    T* weights = weights_ + row * tile.width;
    T* d_scores = weights + tile_size;
    hide(tile, row, d_weights, A{0});
    const Index count = hide(tile, row, scores, -infinity<A>);
    const DropoutMask mask = op_.mask;
    const Index mask_row = first_row_ + tile.top + row;
    const Index left = tile.left;
    const A scale = scale_;
    const A log_sum = op_.log_sum[mask_row];
    Team::for_each(count, [=](Index i) {
      const A p = exponential(scale * scores[i] - log_sum);
      const A f = mask.factor<A>(mask_row, left + i);
      weights[i] = static_cast<T>(p * f);
      d_scores[i] = static_cast<T>(scale * p * (f * d_weights[i] - delta));
    });
    std::fill(weights + count, weights + tile.width, T{});
    std::fill(d_scores + count, d_scores + tile.width, T{});
  }

  /// Puts rows [rows, dim], each times its optional factor, back among the other heads'.
  void write(Sink<T> to, Index base, Index stride, const A* sums, Index rows,
             const A* factors = nullptr) const {
    vectorised([&] {
      const Sink<T> sink = to;
      for (Index row = 0; row < rows; ++row) {
        const A factor = factors != nullptr ? factors[row] : 1;
        const A* sum = sums + row * dim_;
        const Index first = base + row * stride;
        Team::for_each(dim_, [=](Index i) { sink.put(first + i, factor * sum[i]); });
      }
    });
  }

  const Attention<T>& op_;
  Rounding rounding_;
  Index dim_;
  Index stride_;
  Index key_stride_;
  Index sequence_;
  Index first_row_;  // in log_sum
  Index query_base_;
  Index key_base_;
  A scale_;
  A* scores_;   // two tiles, and then the sums
  T* weights_;  // two tiles
};

/// Equal runs of all sequences' heads, one for each thread.
struct HeadShares {
  template <class T>
  explicit HeadShares(const Attention<T>& op)
      : heads(op.batch * op.heads),
        threads(threads_for(heads * op.queries * op.keys * op.head_dim, Index{1} << 13)) {
    if (heads > 0) threads = smaller(threads, heads);
  }

  Index first(Index thread) const { return heads * thread / threads; }

  Index heads;
  Index threads;
};

}  // namespace detail::cpu

template <class T>
struct Kernel<detail::Attention<T>, EigenCpu> {
  static void run(const detail::Attention<T>& op) {
    namespace cpu = detail::cpu;
    const cpu::HeadShares shares(op);
    const cpu::Rounding rounding = cpu::allowed_rounding<T>();
    cpu::parallel_for(shares.threads, [&](Index thread) {
      for (Index head = shares.first(thread); head < shares.first(thread + 1); ++head)
        cpu::AttentionHead<T>(op, head, rounding).forward();
    });
  }
};

/// A group's heads sum into the same dk and dv. Where a group is shared among threads, each has
/// sums of its own, and they are added afterwards, in the threads' order.
template <class T>
struct Kernel<detail::AttentionGradient<T>, EigenCpu> {
  static void run(const detail::AttentionGradient<T>& gradient) {
    namespace cpu = detail::cpu;
    using A = Wide<T>;
    const detail::Attention<T>& op = gradient.forward;
    const cpu::HeadShares shares(op);
    const cpu::Rounding rounding = cpu::allowed_rounding<T>();
    const Index size = 2 * op.keys * op.head_dim;
    // Each thread's are for the group that another began, and for the groups that it begins.
    A* all = cpu::thread_scratch<detail::AttentionGradient<T>, A>(2 * shares.threads * size);
    const auto inherited = [&](Index thread) { return all + 2 * thread * size; };
    const auto begun = [&](Index thread) { return inherited(thread) + size; };

    cpu::parallel_for(shares.threads, [&](Index thread) {
      A* sums = inherited(thread);
      for (Index head = shares.first(thread); head < shares.first(thread + 1); ++head) {
        if (head % op.group == 0) sums = begun(thread);
        if (head % op.group == 0 || head == shares.first(thread)) std::fill_n(sums, size, A{0});
        const cpu::AttentionHead<T> own(op, head, rounding);
        own.backward(gradient, sums);
        if ((head + 1) % op.group == 0 && sums == begun(thread)) own.write_sums(gradient, sums);
      }
    });
    for (Index thread = 1, owner = 0; thread < shares.threads; ++thread) {
      const Index head = shares.first(thread);
      const Index start = head / op.group * op.group;
      if (head == start) continue;
      while (shares.first(owner + 1) <= start) ++owner;
      A* total = begun(owner);
      const A* part = inherited(thread);
      cpu::vectorised([=] { cpu::Team::for_each(size, [=](Index i) { total[i] += part[i]; }); });
      if (shares.first(thread + 1) >= start + op.group)
        cpu::AttentionHead<T>(op, head, rounding).write_sums(gradient, total);
    }
  }
};

}  // namespace hyperexpert
