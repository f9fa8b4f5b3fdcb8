#pragma once

// The sparse products, written for decoding: every weight is read once for each token that chose
// it.

#include "hyperexpert/backend/cuda/rows.hpp"
#include "hyperexpert/core/kernels/array_loops.hpp"
#include "hyperexpert/core/kernels/sparse_products.hpp"

namespace hyperexpert {
namespace detail::cuda {

/// A team for each row of each choice.
template <class T>
struct ChoiceDot {
  SparseDots<T> op;

  __device__ void operator()(Team team, Index row) const {
    const ChosenCodes& chosen = op.chosen;
    const Index choice = row / chosen.r;
    const Index j = row % chosen.r;
    const T* x = op.x + choice / chosen.k * chosen.d;
    const WeightPointer<T> weights = op.weights + chosen.row(chosen.codes[choice], j);
    const Wide<T> dot = weights.int8
                            ? team.sum(chosen.d, [&](Index i) { return widen(x[i]) * weights[i]; })
                            : dot_arrays(team, chosen.d, x, weights.data);
    team.once([&] { op.values[chosen.place_of[choice] * chosen.r + j] = dot; });
  }
};

/// One token has too few columns to fill a GPU, so its choices are summed in parts first.
template <class T>
struct PartOfSum {
  SparseSums<T> op;
  Index parts;
  Wide<T>* sums;  // [tokens, parts, d]

  __device__ void operator()(Index row, Index column) const {
    const ChosenCodes& chosen = op.chosen;
    Wide<T> sum = 0;
    for (Index slot = row % parts; slot < chosen.k; slot += parts) {
      const Index choice = row / parts * chosen.k + slot;
      const Wide<T>* values = op.values + chosen.place_of[choice] * chosen.r;
      for (Index j = 0; j < chosen.r; ++j)
        sum += values[j] * op.weights[chosen.row(chosen.codes[choice], j) + column];
    }
    sums[row * chosen.d + column] = sum;
  }
};

template <class T>
struct WholeSum {
  PartOfSum<T> from;

  __device__ void operator()(Index token, Index column) const {
    const Index d = from.op.chosen.d;
    Wide<T> sum = from.op.addend != nullptr ? widen(from.op.addend[token * d + column]) : 0;
    for (Index part = 0; part < from.parts; ++part)
      sum += from.sums[(token * from.parts + part) * d + column];
    from.op.y[token * d + column] = static_cast<T>(sum);
  }
};

template <class T>
struct CodeGradient {
  SparseGradient<T> op;

  __device__ void operator()(Index row, Index column) const {
    const ChosenCodes& chosen = op.chosen;
    const Index code = row % chosen.c;
    Wide<T> sum = 0;
    for (Index place = chosen.starts[code]; place < chosen.starts[code + 1]; ++place) {
      sum += op.values[place * chosen.r + row / chosen.c] *
             widen(op.x[chosen.token_at[place] * chosen.d + column]);
    }
    op.gradient.put(row * chosen.d + column, sum);
  }
};

}  // namespace detail::cuda

template <class T>
struct Kernel<detail::SparseDots<T>, CublasGpu> {
  static void run(const detail::SparseDots<T>& op) {
    for_each_row<CublasGpu>(op.chosen.places() * op.chosen.r, op.chosen.d,
                            detail::cuda::ChoiceDot<T>{op});
  }
};

template <class T>
struct Kernel<detail::SparseSums<T>, CublasGpu> {
  static void run(const detail::SparseSums<T>& op) {
    const detail::ChosenCodes& chosen = op.chosen;
    const Index parts = detail::ceil_div(chosen.k, 8);
    auto* sums = static_cast<Wide<T>*>(detail::cuda::Context::get().scratch(
        static_cast<std::size_t>(chosen.tokens * parts * chosen.d) * sizeof(Wide<T>)));
    const detail::cuda::PartOfSum<T> part{op, parts, sums};
    for_each_cell<CublasGpu>(chosen.tokens * parts, chosen.d, part);
    for_each_cell<CublasGpu>(chosen.tokens, chosen.d, detail::cuda::WholeSum<T>{part});
  }
};

template <class T>
struct Kernel<detail::SparseGradient<T>, CublasGpu> {
  static void run(const detail::SparseGradient<T>& op) {
    for_each_cell<CublasGpu>(op.chosen.r * op.chosen.c, op.chosen.d,
                             detail::cuda::CodeGradient<T>{op});
  }
};

}  // namespace hyperexpert
