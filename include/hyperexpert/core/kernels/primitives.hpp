#pragma once

// The kernels that each back end writes in its own way, as `Kernel<Op, Backend>`.

#include <cstdint>
#include <span>

#include "hyperexpert/core/backend.hpp"
#include "hyperexpert/core/kernels/launch.hpp"
#include "hyperexpert/core/kernels/weight_pointer.hpp"
#include "hyperexpert/core/math.hpp"
#include "hyperexpert/core/random.hpp"

namespace hyperexpert {

/// A row-major matrix in memory, read as it is or transposed.
template <class T>
struct Factor {
  const T* data = nullptr;
  Index stride = 0;  // between the rows as they are stored
  bool transposed = false;
  detail::Int8Pointer int8{};  // in place of `data`, for a product's b alone
};

template <class T>
Factor<T> matrix(const T* data, Index stride) {
  return {data, stride, false};
}

template <class T>
Factor<T> transposed(const T* data, Index stride) {
  return {data, stride, true};
}

template <class T>
Factor<T> matrix(const detail::WeightPointer<T>& weights, Index stride) {
  return {weights.data, stride, false, weights.int8};
}

template <class T>
Factor<T> transposed(const detail::WeightPointer<T>& weights, Index stride) {
  return {weights.data, stride, true, weights.int8};
}

/// c[m, n] = a[m, k] · b[k, n] + bias[n] + addend[m, n], summed in Wide<T>. Out is T or Wide<T>.
template <class T, class Out = T>
struct Product {
  Index m = 0;
  Index n = 0;
  Index k = 0;
  Factor<T> a{};
  Factor<T> b{};
  Out* c = nullptr;
  Index c_stride = 0;
  const Out* addend = nullptr;  // optional; it has c's stride, and may be c
  const T* bias = nullptr;      // optional
  /// Only c[i, j] with j ≤ i + reach is wanted. A kernel may leave the rest of c as it is.
  Index reach = Index{1} << 62;

  /// How many columns of c are wanted in its first `rows` rows.
  Index wanted_columns(Index rows) const { return detail::smaller(n, rows + reach); }

  /// The same product, written to a gradient [m, n].
  Product into(Sink<Out> sink) const {
    return {m, n, k, a, b, sink.data, n, sink.accumulate ? sink.data : nullptr, bias, reach};
  }
};

/// Products whose results do not overlap, in any order.
template <class T, class Out = T>
struct Products {
  std::span<const Product<T, Out>> list;
};

template <Backend B, class T, class Out>
void multiply_matrices(const Product<T, Out>& product) {
  run<B>(Products<T, Out>{{&product, 1}});
}

namespace detail {

/// Where a factor's element (row, column) lies, counted as the product reads it.
template <class T>
HX_KERNEL WeightPointer<T> place_of(const Factor<T>& factor, Index row, Index column) {
  return WeightPointer<T>(factor.data, factor.int8) +
         (factor.transposed ? column * factor.stride + row : row * factor.stride + column);
}

/// The factor from there on.
template <class T>
Factor<T> from(const Factor<T>& factor, Index row, Index column) {
  const WeightPointer<T> first = place_of(factor, row, column);
  return {first.data, factor.stride, factor.transposed, first.int8};
}

/// The product that gives c's block from (row, column) on, cut off at c's edges.
template <class T, class Out>
Product<T, Out> block_of(Product<T, Out> p, Index row, Index rows, Index column, Index columns) {
  p.m = smaller(rows, p.m - row);
  p.n = smaller(columns, p.n - column);
  p.a = from(p.a, row, 0);
  p.b = from(p.b, 0, column);
  p.c += row * p.c_stride + column;
  if (p.addend != nullptr) p.addend += row * p.c_stride + column;
  if (p.bias != nullptr) p.bias += column;
  p.reach += row - column;
  return p;
}

/// A stable sort of the positions 0 … size − 1 by their keys. Those with key j end up in
/// order[starts[j]] … order[starts[j + 1] − 1]. A key outside [0, key_count) is left out.
struct SortByKey {
  Index size;
  Index key_count;
  const std::int32_t* keys;  // [size]
  Index* order;              // [size]
  Index* starts;             // [key_count + 1]
};

/// out = dropout(softmax(scale · q kᵀ)) v for every sequence and head. The queries are the last of
/// the key positions: query i sees the keys up to i + keys − queries. The mask's row is the index
/// into `log_sum`, and its column the key.
template <class T>
struct Attention {
  Index batch;
  Index heads;
  Index head_dim;
  Index queries;
  Index keys;
  const T* q;        // [batch, queries, heads, head_dim]
  const T* k;        // [batch, keys + spare_keys, heads / group, head_dim]
  const T* v;        // like k
  T* out;            // like q
  Wide<T>* log_sum;  // [batch, heads, queries]: log Σ exp(score), which recovers the softmax
  DropoutMask mask;
  Index group = 1;   // the heads, in a row, that share a head of k and v
  Index window = 0;  // the most keys that a query sees; 0 is no limit
  double scale = 1 / ::sqrt(static_cast<double>(head_dim));
  Index spare_keys = 0;  // a cache's unused rows, after each sequence's keys
  /// Optional, [batch, queries]: how many keys of its own example lie before each query. It sees
  /// no others.
  const std::int32_t* positions = nullptr;

  HX_KERNEL Index key_heads() const { return heads / group; }

  /// A query sees the keys first_key … end_key − 1.
  HX_KERNEL Index end_key(Index query) const { return query + 1 + keys - queries; }
  HX_KERNEL Index first_key(Index sequence, Index query) const {
    if (positions == nullptr) return window_start(query);
    const Index own = end_key(query) - 1;
    const Index before = positions[sequence * queries + query];
    return before > 0 ? own - smaller(before, own - window_start(query)) : own;
  }

  /// A lower bound of first_key, which the host can compute too.
  HX_KERNEL Index window_start(Index query) const {
    return window > 0 && end_key(query) > window ? end_key(query) - window : 0;
  }

  /// Where a head's first query and first key lie, for head = sequence · heads + the head in it.
  HX_KERNEL Index query_offset(Index head) const {
    return (head / heads * queries * heads + head % heads) * head_dim;
  }
  HX_KERNEL Index key_offset(Index head) const {
    return (head / heads * (keys + spare_keys) * key_heads() + head % heads / group) * head_dim;
  }
};

/// The gradients of an Attention that has run.
template <class T>
struct AttentionGradient {
  Attention<T> forward;
  const T* d_out;
  Wide<T>* delta;  // scratch like log_sum, for d_out · out
  Sink<T> dq;      // all three are wanted, and do not overlap
  Sink<T> dk;
  Sink<T> dv;
};

}  // namespace detail
}  // namespace hyperexpert
