#pragma once

// How attention is cut into blocks of queries, and the row kernels that stand between a block's
// products.

#include <cmath>

#include "hyperexpert/backend/cuda/rows.hpp"
#include "hyperexpert/core/kernels/array_loops.hpp"
#include "hyperexpert/core/kernels/primitives.hpp"

namespace hyperexpert::detail::cuda {

struct Range {
  Index first;
  Index count;

  HX_KERNEL bool holds(Index i) const { return first <= i && i < first + count; }
};

/// Some queries of some sequences, and the keys that any of them sees. It has a matrix for each
/// sequence and key head, with a row for each query of each head that shares the key head. So a
/// product reads shared keys once, and sums their gradients over the heads.
template <class T>
struct QueryBlock {
  Attention<T> op;
  Range sequences;
  Range queries;
  Range keys;

  struct Row {
    Index offset;  // into an array like q
    Index index;   // into `log_sum`, and the dropout mask's row
    Range seen;    // of the block's keys
  };

  HX_KERNEL Index height() const { return queries.count * op.group; }
  HX_KERNEL Index rows() const { return sequences.count * op.key_heads() * height(); }
  /// Between rows of scores: the tensor cores need them aligned.
  HX_KERNEL Index stride() const { return round_up(keys.count, 8); }

  __device__ Row row(Index number) const {
    const Index matrix = number / height();
    const Index sequence = sequences.first + matrix / op.key_heads();
    const Index head = sequence * op.heads + matrix % op.key_heads() * op.group + number % op.group;
    const Index query = queries.first + number % height() / op.group;
    const Index first_key = op.first_key(sequence, query);
    return {op.query_offset(head) + query * op.heads * op.head_dim,
            head * op.queries + query,
            {first_key - keys.first, op.end_key(query) - first_key}};
  }

  __device__ Wide<T> kept(const Row& at, Index column) const {
    return op.mask.drops() ? op.mask.template factor<Wide<T>>(at.index, keys.first + column) : 1;
  }
};

/// The block's rows of an array like q.
template <class T>
struct GatherRows {
  QueryBlock<T> block;
  const T* from;
  T* to;

  __device__ void operator()(Team team, Index row) const {
    const Index width = block.op.head_dim;
    const auto same = [](Wide<T> value) { return value; };
    map_arrays(team, width, Assign<T>{to + row * width}, same, from + block.row(row).offset);
  }
};

template <class T>
struct ScatterRows {
  QueryBlock<T> block;
  const Wide<T>* from;
  const Wide<T>* factors;  // optional; one for each row
  Sink<T> to;

  __device__ void operator()(Team team, Index row) const {
    const Index width = block.op.head_dim;
    const Index offset = block.row(row).offset;
    const Wide<T> factor = factors != nullptr ? factors[row] : 1;
    team.for_each(width, [&](Index i) { to.put(offset + i, factor * from[row * width + i]); });
  }
};

/// From sums [sequences, key heads, keys, head_dim] to an array like k.
template <class T>
struct ScatterKeys {
  Attention<T> op;
  Index first_sequence;
  const Wide<T>* from;
  Sink<T> to;

  __device__ void operator()(Team team, Index row) const {
    const Index head = first_sequence * op.heads + row / op.keys * op.group;
    const Index offset = op.key_offset(head) + row % op.keys * op.key_heads() * op.head_dim;
    team.for_each(op.head_dim, [&](Index i) { to.put(offset + i, from[row * op.head_dim + i]); });
  }
};

/// share · weights = p m, with p the softmax of a row's scaled scores and m the dropout mask. The
/// largest weight is 1, which bfloat16 holds exactly.
template <class T>
struct WeighKeys {
  using A = Wide<T>;

  QueryBlock<T> block;
  const A* scores;
  T* weights;
  A* shares;

  __device__ void operator()(Team team, Index row) const {
    const auto at = block.row(row);
    const Index start = row * block.stride();
    const auto scale = static_cast<A>(block.op.scale);
    const auto score = [&](Index column) { return scores[start + column] * scale; };
    const A top = team.max(at.seen.count, [&](Index i) { return score(at.seen.first + i); });
    const A total = team.sum(at.seen.count,
                             [&](Index i) { return exponential(score(at.seen.first + i) - top); });
    team.for_each(block.keys.count, [&](Index column) {
      const A p = at.seen.holds(column) ? exponential(score(column) - top) : 0;
      weights[start + column] = static_cast<T>(p * block.kept(at, column));
    });
    team.once([&] {
      block.op.log_sum[at.index] = top + std::log(total);
      shares[row] = 1 / total;
    });
  }
};

/// The same weights from `log_sum`, and d_scores = scale · p (m d_weights − Σ p m d_weights).
template <class T>
struct WeighKeysBackward {
  using A = Wide<T>;

  QueryBlock<T> block;
  const A* scores;
  const A* d_weights;
  T* weights;
  T* d_scores;

  __device__ void operator()(Team team, Index row) const {
    const auto at = block.row(row);
    const Index start = row * block.stride();
    const auto scale = static_cast<A>(block.op.scale);
    const A log_sum = block.op.log_sum[at.index];
    const auto softmax = [&](Index column) {
      return exponential(scores[start + column] * scale - log_sum);
    };
    const A mean = team.sum(at.seen.count, [&](Index i) {
      const Index column = at.seen.first + i;
      return softmax(column) * block.kept(at, column) * d_weights[start + column];
    });
    team.for_each(block.keys.count, [&](Index column) {
      A weight = 0;
      A slope = 0;
      if (at.seen.holds(column)) {
        const A p = softmax(column);
        weight = p * block.kept(at, column);
        slope = (weight * d_weights[start + column] - p * mean) * scale;
      }
      weights[start + column] = static_cast<T>(weight);
      d_scores[start + column] = static_cast<T>(slope);
    });
  }
};

}  // namespace hyperexpert::detail::cuda
