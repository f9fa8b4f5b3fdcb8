#pragma once

// Fused causal attention. Scores exist a tile at a time, in registers. Each result is summed by the
// one block that owns it, with no atomics, so it repeats bit for bit. A head that is wider than a
// span is shared among blocks, each of which computes the scores again.

#include <cmath>

#include "hyperexpert/backend/cuda/rows.hpp"
#include "hyperexpert/backend/cuda/tiles.hpp"
#include "hyperexpert/core/kernels/primitives.hpp"

namespace hyperexpert {
namespace detail::cuda {

/// A block's share: a tile of positions and a span of columns, of one head of one sequence.
template <class T>
struct HeadTile {
  using A = Wide<T>;

  const Attention<T>& op;
  bool of_keys;  // or of queries
  Index left;
  Index first;
  Index head;  // sequence · heads + the head within it; for keys, the first head of their group

  static Index blocks(const Attention<T>& op, bool of_keys) {
    const Index tiles =
        of_keys ? op.key_heads() * ceil_div(op.keys, tile) : op.heads * ceil_div(op.queries, tile);
    return op.batch * tiles * ceil_div(op.head_dim, span);
  }

  __device__ HeadTile(const Attention<T>& attention, bool keys, Index block)
      : op(attention),
        of_keys(keys),
        left(block % ceil_div(op.head_dim, span) * span),
        first(block / ceil_div(op.head_dim, span) % ceil_div(positions(), tile) * tile),
        head(block / ceil_div(op.head_dim, span) / ceil_div(positions(), tile) *
             (keys ? op.group : 1)) {}

  __device__ Index positions() const { return of_keys ? op.keys : op.queries; }

  /// This head's part of an array like q, and of one like k.
  __device__ Padded<T> queries(const T* data) const {
    return {data + op.query_offset(head), op.queries, op.head_dim, op.heads * op.head_dim};
  }
  __device__ Padded<T> keys(const T* data) const {
    return {data + op.key_offset(head), op.keys, op.head_dim, op.key_heads() * op.head_dim};
  }

  __device__ A scale() const { return static_cast<A>(op.scale); }
  __device__ bool sees(Index query, Index key) const {
    return query < op.queries && op.first_key(query) <= key && key < op.end_key(query);
  }

  /// The keys that this tile of queries sees.
  __device__ Index first_key() const { return op.first_key(first); }
  __device__ Index end_key() const { return smaller(op.end_key(first + tile - 1), op.keys); }

  /// The queries that see this tile of keys.
  __device__ Index past() const { return op.keys - op.queries; }
  __device__ Index first_query() const { return first > past() ? first - past() : 0; }
  __device__ Index end_query() const {
    return op.window > 0 ? smaller(first + tile + op.window - past(), op.queries) : op.queries;
  }

  /// The index into `log_sum` and `delta`, and the dropout mask's row.
  __device__ Index row(Index query) const { return head * op.queries + query; }

  __device__ A kept(Index query, Index key) const {
    return op.mask.drops() ? op.mask.template factor<A>(row(query), key) : 1;
  }

  /// Writes what Tiles::add_rows has summed.
  __device__ void store(Sink<T> to, const A (&sums)[span_tiles][warp_rows]) const {
    const Index start = of_keys ? op.key_offset(head) : op.query_offset(head);
    const Index stride = (of_keys ? op.key_heads() : op.heads) * op.head_dim;
#pragma unroll
    for (int t = 0; t < span_tiles; ++t) {
#pragma unroll
      for (int r = 0; r < warp_rows; ++r) {
        const Index position = first + own_row(r);
        const Index column = left + Index{t} * tile + threadIdx.x;
        if (position < positions() && column < op.head_dim) {
          to.put(start + position * stride + column, sums[t][r]);
        }
      }
    }
  }
};

/// The softmax runs online: when a larger score comes, what has been summed is scaled down to it.
template <class T>
struct AttendTile {
  using A = Wide<T>;

  Attention<T> op;

  __device__ void operator()(Index block) const {
    __shared__ Tiles<A> tiles;
    const HeadTile<T> at(op, false, block);
    A out[span_tiles][warp_rows] = {};
    A total[warp_rows] = {};  // over this lane's keys
    A top[warp_rows];
    for (A& score : top) score = -infinity<A>;

    for (Index first_key = at.first_key(); first_key < at.end_key(); first_key += tile) {
      const Index key = first_key + threadIdx.x;
      A weights[warp_rows];
      tiles.dot_rows(weights, at.queries(op.q), at.first, at.keys(op.k), first_key);
#pragma unroll
      for (int r = 0; r < warp_rows; ++r) {
        const Index query = at.first + own_row(r);
        const A score = at.sees(query, key) ? weights[r] * at.scale() : -infinity<A>;
        const A highest = across_warp(Larger{}(top[r], score), Larger{});
        const A base = highest == -infinity<A> ? 0 : highest;  // ∞ − ∞ is not a number
        const A rescale = exponential(top[r] - base);
        const A weight = exponential(score - base);
        top[r] = highest;
        total[r] = total[r] * rescale + weight;
        for (auto& columns : out) columns[r] *= rescale;
        weights[r] = weight * at.kept(query, key);
      }
      tiles.add_rows(out, weights, at.keys(op.v), first_key, at.left);
    }

#pragma unroll
    for (int r = 0; r < warp_rows; ++r) {
      const Index query = at.first + own_row(r);
      const A sum = across_warp(total[r], Add{});
      if (query >= op.queries) continue;
      for (auto& columns : out) columns[r] /= sum;
      if (at.left == 0 && threadIdx.x == 0) op.log_sum[at.row(query)] = top[r] + std::log(sum);
    }
    at.store({op.out}, out);
  }
};

/// delta = d_out · out, for the rows [batch, queries, heads]
template <class T>
struct AttentionDelta {
  AttentionGradient<T> op;

  __device__ void operator()(Team team, Index row) const {
    const Attention<T>& forward = op.forward;
    const Index first = row * forward.head_dim;
    const Wide<T> delta = team.sum(forward.head_dim, [&](Index i) {
      return widen(op.d_out[first + i]) * widen(forward.out[first + i]);
    });
    const Index token = row / forward.heads;
    const Index head = token / forward.queries * forward.heads + row % forward.heads;
    team.once([&] { op.delta[head * forward.queries + token % forward.queries] = delta; });
  }
};

/// With p the softmax and m the mask: ds = scale · p (m d_out · v − delta), and
/// dq = Σ ds k over the keys; dk = Σ ds q and dv = Σ p m d_out over the queries.
template <class T>
struct AttentionBackward {
  using A = Wide<T>;

  AttentionGradient<T> op;

  /// Turns q · k into p m, and d_out · v into ds.
  __device__ void differentiate(const HeadTile<T>& at, Index query, Index key, A& score,
                                A& slope) const {
    if (!at.sees(query, key)) {
      score = slope = 0;
      return;
    }
    const A p = exponential(score * at.scale() - op.forward.log_sum[at.row(query)]);
    const A kept = at.kept(query, key);
    score = p * kept;
    slope = p * (slope * kept - op.delta[at.row(query)]) * at.scale();
  }
};

template <class T>
struct QueryGradient : AttentionBackward<T> {
  __device__ void operator()(Index block) const {
    using A = Wide<T>;
    __shared__ Tiles<A> tiles;
    const Attention<T>& f = this->op.forward;
    const HeadTile<T> at(f, false, block);
    const Padded<T> k = at.keys(f.k);
    A dq[span_tiles][warp_rows] = {};
    for (Index first_key = at.first_key(); first_key < at.end_key(); first_key += tile) {
      A p[warp_rows];
      A ds[warp_rows];
      tiles.dot_rows(p, at.queries(f.q), at.first, k, first_key);
      tiles.dot_rows(ds, at.queries(this->op.d_out), at.first, at.keys(f.v), first_key);
#pragma unroll
      for (int r = 0; r < warp_rows; ++r) {
        this->differentiate(at, at.first + own_row(r), first_key + threadIdx.x, p[r], ds[r]);
      }
      tiles.add_rows(dq, ds, k, first_key, at.left);
    }
    at.store(this->op.dq, dq);
  }
};

template <class T>
struct KeyValueGradient : AttentionBackward<T> {
  __device__ void operator()(Index block) const {
    using A = Wide<T>;
    __shared__ Tiles<A> tiles;
    const Attention<T>& f = this->op.forward;
    const HeadTile<T> at(f, true, block);
    A dk[span_tiles][warp_rows] = {};
    A dv[span_tiles][warp_rows] = {};
    for (HeadTile<T> reader = at; reader.head < at.head + f.group; ++reader.head) {
      const Padded<T> q = reader.queries(f.q);
      const Padded<T> d_out = reader.queries(this->op.d_out);
      for (Index query = at.first_query(); query < at.end_query(); query += tile) {
        A p[warp_rows];
        A ds[warp_rows];
        tiles.dot_rows(p, at.keys(f.k), at.first, q, query);
        tiles.dot_rows(ds, at.keys(f.v), at.first, d_out, query);
#pragma unroll
        for (int r = 0; r < warp_rows; ++r) {
          this->differentiate(reader, query + threadIdx.x, at.first + own_row(r), p[r], ds[r]);
        }
        tiles.add_rows(dk, ds, q, query, at.left);
        tiles.add_rows(dv, p, d_out, query, at.left);
      }
    }
    at.store(this->op.dk, dk);
    at.store(this->op.dv, dv);
  }
};

template <class T, class Body>
void launch_tiles(const Attention<T>& op, bool of_keys, const Body& body) {
  launch(HeadTile<T>::blocks(op, of_keys), warp_lanes, block_warps, body);
}

}  // namespace detail::cuda

template <class T>
struct Kernel<detail::Attention<T>, CublasGpu> {
  static void run(const detail::Attention<T>& op) {
    detail::cuda::launch_tiles(op, false, detail::cuda::AttendTile<T>{op});
  }
};

template <class T>
struct Kernel<detail::AttentionGradient<T>, CublasGpu> {
  static void run(const detail::AttentionGradient<T>& op) {
    namespace gpu = detail::cuda;
    const detail::Attention<T>& f = op.forward;
    for_each_row<CublasGpu>(f.batch * f.queries * f.heads, f.head_dim, gpu::AttentionDelta<T>{op});
    gpu::launch_tiles(f, false, gpu::QueryGradient<T>{{op}});
    gpu::launch_tiles(f, true, gpu::KeyValueGradient<T>{{op}});
  }
};

}  // namespace hyperexpert
