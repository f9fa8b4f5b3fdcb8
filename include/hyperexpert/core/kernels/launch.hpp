#pragma once

// Portable kernels. A kernel's body is a small struct with an HX_KERNEL call operator, written
// once; a back end only decides how to spread it over its threads and lanes.
//
// A body that works on a whole row gets a team, the lanes that share the row:
//
//   team.for_each(n, f)                    f(i) for i < n, in any order
//   team.sum(n, f)                         Σ f(i), in a fixed order; every lane gets it
//   team.max(n, f)                         the largest f(i), NaNs left out; −∞ if there is none
//   team.column_sums(rows, n, f, emit)     emit(i, Σ f(row, i) over the rows) for i < n
//   team.once(f)                           f() on one lane
//
// Every lane runs the code between these calls, so write to memory only inside them. What one call
// wrote, the next can read.

#include <span>

#include "hyperexpert/core/backend.hpp"
#include "hyperexpert/core/math.hpp"

namespace hyperexpert {

/// body(team, row) for each of `count` independent rows, of about `width` elements' work.
template <class Body>
struct Rows {
  Index count;
  Index width;
  Body body;
};

/// Several Rows, in one launch.
template <class Body>
struct RowsBatch {
  std::span<const Rows<Body>> parts;
};

namespace detail {

/// Cuts each row of a matrix into chunks, a team to a chunk.
template <class Body, Index Chunk>
struct Cells {
  Body body;
  Index width;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index piece) const {
    const Index pieces = ceil_div(width, Chunk);
    const Index row = pieces == 1 ? piece : piece / pieces;
    const Index first = (piece - row * pieces) * Chunk;
    team.for_each(smaller(Chunk, width - first), [&](Index i) { body(row, first + i); });
  }
};

template <class Body>
struct Flat {
  Body body;
  HX_KERNEL void operator()(Index /*row*/, Index i) const { body(i); }
};

template <Backend B, class Body>
using Elements = Cells<Flat<Body>, B::chunk>;

template <Backend B, class Body>
Rows<Cells<Body, B::chunk>> cells(Index rows, Index width, const Body& body) {
  return {rows * ceil_div(width, B::chunk), smaller(width, B::chunk), {body, width}};
}

template <Backend B, class Body>
Rows<Elements<B, Body>> elements(Index size, const Body& body) {
  return cells<B>(1, size, Flat<Body>{body});
}

}  // namespace detail

/// body(team, row) for every row.
template <Backend B, class Body>
void for_each_row(Index rows, Index width, const Body& body) {
  run<B>(Rows<Body>{rows, width, body});
}

/// body(row, column) for every cell of a matrix, in any order.
template <Backend B, class Body>
void for_each_cell(Index rows, Index width, const Body& body) {
  run<B>(detail::cells<B>(rows, width, body));
}

/// body(i) for every i < size, in any order.
template <Backend B, class Body>
void for_each_element(Index size, const Body& body) {
  run<B>(detail::elements<B>(size, body));
}

/// Where a kernel writes a gradient. The first write to it assigns and later ones add, so that
/// nothing has to be zeroed.
template <class T>
struct Sink {
  T* data = nullptr;
  bool accumulate = false;

  /// False where nothing needs this gradient.
  HX_KERNEL explicit operator bool() const { return data != nullptr; }

  /// Call it once for every element.
  HX_KERNEL void put(Index i, Wide<T> value) const {
#ifdef __CUDA_ARCH__
    data[i] = static_cast<T>(accumulate ? widen(data[i]) + value : value);
#else
    data[i] = static_cast<T>(detail::select(accumulate, widen(data[i]), Wide<T>{0}) + value);
#endif
  }
};

}  // namespace hyperexpert
