#pragma once

// Products in which each token meets only the weights of the codes that it chose. Each back end
// writes them as `Kernel<Op, Backend>`. A code owns r rows of weights [r, c, d], and each choice of
// it has r values.

#include <cstdint>

#include "hyperexpert/core/kernels/launch.hpp"
#include "hyperexpert/core/kernels/weight_pointer.hpp"

namespace hyperexpert::detail {

/// Each token's k choices among c codes. A choice's place is its position once all are sorted by
/// code, so that whoever holds a code's weights finds its tokens and their values side by side.
struct ChosenCodes {
  Index tokens;
  Index k;
  Index r;
  Index c;
  Index d;
  const std::int32_t* codes;  // [tokens, k], ascending
  const Index* place_of;      // [tokens, k]
  const Index* starts;        // [c + 1]: each code's first place
  const Index* token_at;      // [tokens · k], by place

  HX_KERNEL Index places() const { return tokens * k; }

  /// Where a code's row j starts in the weights.
  HX_KERNEL Index row(Index code, Index j) const { return (j * c + code) * d; }
};

/// values[place, j] = x[token] · weights[j, code]
template <class T>
struct SparseDots {
  ChosenCodes chosen;
  const T* x;  // [tokens, d]
  WeightPointer<T> weights;
  Wide<T>* values;
};

/// y[token] = addend[token] + Σ values[place, j] weights[j, code], over the token's choices and j
template <class T>
struct SparseSums {
  ChosenCodes chosen;
  const Wide<T>* values;
  WeightPointer<T> weights;
  const T* addend;  // optional; it may be y
  T* y;             // [tokens, d]
};

/// gradient[j, code] = Σ values[place, j] x[token], over the code's tokens; 0 if it has none
template <class T>
struct SparseGradient {
  ChosenCodes chosen;
  const Wide<T>* values;
  const T* x;  // [tokens, d]
  Sink<T> gradient;
};

}  // namespace hyperexpert::detail
