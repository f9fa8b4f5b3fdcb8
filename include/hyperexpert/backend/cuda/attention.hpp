#pragma once

// Causal attention on cuBLAS's batched products, a block of queries at a time. A block's scores
// exist only while it is worked on, and the backward pass computes them again, so memory is linear
// in the length.

#include <algorithm>
#include <cstddef>
#include <utility>

#include "hyperexpert/backend/cuda/batched_product.hpp"
#include "hyperexpert/backend/cuda/query_block.hpp"

namespace hyperexpert {
namespace detail::cuda {

/// The most that a block holds, unless a single query has more scores.
struct BlockLimits {
  Index queries = 512;
  Index scores = Index{1} << 25;
};

template <class T>
class BlockedAttention {
 public:
  explicit BlockedAttention(const Attention<T>& op, const BlockLimits& limits = {}) : op_(op) {
    if (op.batch == 0 || op.queries == 0) return;
    queries_ = smaller(limits.queries, op.queries);
    const Index keys = op.window > 0 ? smaller(op.window + queries_ - 1, op.keys) : op.keys;
    const Index each = op.heads * round_up(keys, 8);
    queries_ = std::clamp<Index>(limits.scores / each, 1, queries_);
    sequences_ = std::clamp<Index>(limits.scores / (each * queries_), 1, op.batch);
    scores_ = sequences_ * queries_ * each;
    elements_ = sequences_ * queries_ * op.heads * op.head_dim;
  }

  void forward() const {
    if (scores_ == 0) return;
    const Index rows = elements_ / op_.head_dim;
    Pieces pieces(room<A>(scores_) + room<T>(scores_) + room<T>(elements_) + room<A>(elements_) +
                  room<A>(rows));
    A* scores = pieces.template take<A>(scores_);
    T* weights = pieces.template take<T>(scores_);
    T* q = pieces.template take<T>(elements_);
    A* out = pieces.template take<A>(elements_);
    A* shares = pieces.template take<A>(rows);
    for (Index sequence = 0; sequence < op_.batch; sequence += sequences_) {
      for (Index query = 0; query < op_.queries; query += queries_) {
        const Block block = block_at(sequence, query);
        dot_with_keys(block, op_.q, q, op_.k, scores);
        for_each_row<CublasGpu>(block.rows(), block.keys.count,
                                WeighKeys<T>{block, scores, weights, shares});
        sum_over_keys(block, weights, op_.v, out, {op_.out}, shares);
      }
    }
  }

  /// dq = d_scores k, dk = d_scoresᵀ q and dv = weightsᵀ d_out. The last two are summed over the
  /// blocks in Wide<T>, and rounded once.
  void backward(const T* d_out, Sink<T> dq, Sink<T> dk, Sink<T> dv) const {
    if (scores_ == 0) return;
    const Index sums = key_sums();
    Pieces pieces(backward_bytes());
    A* scores = pieces.template take<A>(scores_);
    A* d_weights = pieces.template take<A>(scores_);
    T* weights = pieces.template take<T>(scores_);
    T* d_scores = pieces.template take<T>(scores_);
    T* q_rows = pieces.template take<T>(elements_);
    T* d_out_rows = pieces.template take<T>(elements_);
    A* dq_rows = pieces.template take<A>(elements_);
    A* dk_sums = pieces.template take<A>(sums);
    A* dv_sums = pieces.template take<A>(sums);
    for (Index sequence = 0; sequence < op_.batch; sequence += sequences_) {
      CublasGpu::zero(dk_sums, bytes_of<A>(sums));
      CublasGpu::zero(dv_sums, bytes_of<A>(sums));
      for (Index query = 0; query < op_.queries; query += queries_) {
        const Block block = block_at(sequence, query);
        dot_with_keys(block, op_.q, q_rows, op_.k, scores);
        dot_with_keys(block, d_out, d_out_rows, op_.v, d_weights);
        for_each_row<CublasGpu>(block.rows(), block.keys.count,
                                WeighKeysBackward<T>{block, scores, d_weights, weights, d_scores});
        sum_over_keys(block, d_scores, op_.k, dq_rows, dq);
        add_over_queries(block, d_scores, q_rows, dk_sums);
        add_over_queries(block, weights, d_out_rows, dv_sums);
      }
      const Index rows = smaller(sequences_, op_.batch - sequence) * op_.key_heads() * op_.keys;
      for_each_row<CublasGpu>(rows, op_.head_dim, ScatterKeys<T>{op_, sequence, dk_sums, dk});
      for_each_row<CublasGpu>(rows, op_.head_dim, ScatterKeys<T>{op_, sequence, dv_sums, dv});
    }
  }

  Index backward_bytes() const {
    return 2 * (room<A>(scores_) + room<T>(scores_) + room<T>(elements_) + room<A>(key_sums())) +
           room<A>(elements_);
  }

 private:
  using A = Wide<T>;
  using Block = QueryBlock<T>;

  template <class U>
  static Index room(Index count) {
    return round_up(count * Index{sizeof(U)}, 256);
  }

  /// The thread's scratch, handed out in aligned pieces.
  class Pieces {
   public:
    explicit Pieces(Index bytes)
        : next_(static_cast<std::byte*>(Context::get().scratch(static_cast<std::size_t>(bytes)))) {}

    template <class U>
    U* take(Index count) {
      return reinterpret_cast<U*>(std::exchange(next_, next_ + room<U>(count)));
    }

   private:
    std::byte* next_;
  };

  Index key_sums() const { return sequences_ * op_.key_heads() * op_.keys * op_.head_dim; }

  Block block_at(Index sequence, Index query) const {
    const Index count = smaller(queries_, op_.queries - query);
    const Index first_key = op_.window_start(query);
    return {op_,
            {sequence, smaller(sequences_, op_.batch - sequence)},
            {query, count},
            {first_key, op_.end_key(query + count - 1) - first_key}};
  }

  Axes counts(const Block& block) const { return {block.sequences.count, op_.key_heads()}; }

  /// One for each sequence and key head, of `height` rows each, with no gaps.
  template <class U>
  Matrices<U> dense(U* data, Index height, Index stride) const {
    return {data, stride, {op_.key_heads() * height * stride, height * stride}};
  }

  /// The block's keys, where they lie in an array like k.
  Matrices<const T> keys_in(const T* data, const Block& block) const {
    const Index stride = op_.key_heads() * op_.head_dim;
    return {data + op_.key_offset(block.sequences.first * op_.heads) + block.keys.first * stride,
            stride,
            {op_.key_offset(op_.heads), op_.head_dim}};
  }

  /// rows = the block's rows of `like_q`, and dots = rows · like_kᵀ
  void dot_with_keys(const Block& block, const T* like_q, T* rows, const T* like_k, A* dots) const {
    for_each_row<CublasGpu>(block.rows(), op_.head_dim, GatherRows<T>{block, like_q, rows});
    multiply_each<T>(counts(block), block.height(), block.keys.count, op_.head_dim,
                     dense<const T>(rows, block.height(), op_.head_dim),
                     keys_in(like_k, block).transposed(),
                     dense(dots, block.height(), block.stride()));
  }

  /// rows = weights · like_k, which then go to their places in `like_q`, times their factors
  void sum_over_keys(const Block& block, const T* weights, const T* like_k, A* rows, Sink<T> like_q,
                     const A* factors = nullptr) const {
    multiply_each<T>(counts(block), block.height(), op_.head_dim, block.keys.count,
                     dense(weights, block.height(), block.stride()), keys_in(like_k, block),
                     dense(rows, block.height(), op_.head_dim));
    for_each_row<CublasGpu>(block.rows(), op_.head_dim,
                            ScatterRows<T>{block, rows, factors, like_q});
  }

  /// sums += weightsᵀ · rows, at the block's keys
  void add_over_queries(const Block& block, const T* weights, const T* rows, A* sums) const {
    multiply_each<T>(counts(block), block.keys.count, op_.head_dim, block.height(),
                     dense(weights, block.height(), block.stride()).transposed(),
                     dense(rows, block.height(), op_.head_dim),
                     dense(sums + block.keys.first * op_.head_dim, op_.keys, op_.head_dim), true);
  }

  Attention<T> op_;
  // The most in a block:
  Index sequences_ = 0;
  Index queries_ = 0;
  Index scores_ = 0;
  Index elements_ = 0;  // of q
};

}  // namespace detail::cuda

template <class T>
struct Kernel<detail::Attention<T>, CublasGpu> {
  static void run(const detail::Attention<T>& op) {
    detail::cuda::BlockedAttention<T>(op).forward();
  }
};

template <class T>
struct Kernel<detail::AttentionGradient<T>, CublasGpu> {
  static Index scratch_bytes(const detail::Attention<T>& op) {
    return detail::cuda::BlockedAttention<T>(op).backward_bytes();
  }

  static void run(const detail::AttentionGradient<T>& op) {
    detail::cuda::BlockedAttention<T>(op.forward).backward(op.d_out, op.dq, op.dk, op.dv);
  }
};

}  // namespace hyperexpert
