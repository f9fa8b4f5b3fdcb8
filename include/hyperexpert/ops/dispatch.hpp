#pragma once

// Takes tokens to their experts and back. In between they are tokens × k rows sorted by expert, so
// no buffer's size depends on the loads, and nothing is dropped (Gale and others, "MegaBlocks",
// 2022).

#include <cstdint>
#include <span>
#include <vector>

#include "hyperexpert/ops/cast.hpp"
#include "hyperexpert/ops/ids.hpp"

namespace hyperexpert {
namespace detail {

/// Assignment token · k + slot is one of a token's choices.
struct Assignments {
  Index k = 0;
  const Index* order = nullptr;   // [tokens · k]: each sorted row's assignment
  const Index* row_of = nullptr;  // [tokens · k]: each assignment's sorted row
  std::span<const Index> starts;  // [experts + 1], on the host: each expert's first row

  std::vector<Index> loads() const {
    std::vector<Index> counts(starts.size() - 1);
    for (std::size_t e = 0; e < counts.size(); ++e) counts[e] = starts[e + 1] - starts[e];
    return counts;
  }
};

struct InvertOrder {
  Index* row_of;
  const Index* order;
  HX_KERNEL void operator()(Index row) const { row_of[order[row]] = row; }
};

/// The one place where an MoE layer waits for a device: the products' sizes are host values.
template <class B>
Assignments assign(Recorder<B>& tape, const SortByKey& sorted, Index k) {
  const std::span<Index> starts = host_workspace<Index>(tape, sorted.key_count + 1);
  B::download(starts.data(), sorted.starts, starts.size_bytes());
  // Only now: a bad index leaves gaps in the order, and a GPU reports it at the download.
  auto* row_of = workspace<Index>(tape, sorted.size);
  for_each_element<B>(sorted.size, InvertOrder{row_of, sorted.order});
  return {k, sorted.order, row_of, starts};
}

/// Every assignment's weight, on the way to the experts.
struct Ones {
  HX_KERNEL float operator[](Index /*assignment*/) const { return 1; }
};

/// What the two directions share.
template <class T, class Weights>
struct Transfer {
  Index k;
  Index width;
  const Index* places;
  Weights weights;
  const T* in;
  Sink<T> out;
};

/// out[row] = weight · in[its token], with `places` the order.
template <class T, class Weights = const Wide<T>*>
struct ToExperts {
  Transfer<T, Weights> move;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Wide<T> weight = move.weights[move.places[row]];
    const T* token = move.in + move.places[row] / move.k * move.width;
    team.for_each(move.width,
                  [&](Index i) { move.out.put(row * move.width + i, weight * widen(token[i])); });
  }
};

/// out[token] = Σ weight · in[row] over its k rows, with `places` the inverse order.
template <class T, class Weights = const Wide<T>*>
struct ToTokens {
  Transfer<T, Weights> move;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index token) const {
    const Index first = token * move.k;
    team.column_sums(
        move.k, move.width,
        [&](Index slot, Index i) {
          return move.weights[first + slot] *
                 widen(move.in[move.places[first + slot] * move.width + i]);
        },
        [&](Index i, Wide<T> sum) { move.out.put(token * move.width + i, sum); });
  }
};

template <class T>
struct WeightGradient {
  Index k;
  Index width;
  const Index* row_of;
  const T* rows;
  const T* dy;
  Sink<Wide<T>> d_weights;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index assignment) const {
    const T* row = rows + row_of[assignment] * width;
    const T* gradient = dy + assignment / k * width;
    const Wide<T> dot =
        team.sum(width, [&](Index i) { return widen(row[i]) * widen(gradient[i]); });
    team.once([&] { d_weights.put(assignment, dot); });
  }
};

/// x[..., width] as sorted rows [tokens · k, width].
template <class B, class T>
Variable<B, T> dispatch(Recorder<B>& tape, const Variable<B, T>& x, const Assignments& to) {
  const Index tokens = x.shape().rows();
  const Index width = x.shape().width();
  const auto rows = output<T>(tape, {tokens * to.k, width}, x);
  for_each_row<B>(tokens * to.k, width,
                  ToExperts<T, Ones>{{to.k, width, to.order, {}, x.data(), {rows.mutable_data()}}});
  tape.record("dispatch", rows, [=](const T* d_rows) {
    for_each_row<B>(tokens, to.k * width,
                    ToTokens<T, Ones>{{to.k, width, to.row_of, {}, d_rows, x.grad_sink()}});
  });
  return rows;
}

/// y[..., :] = Σ weights[..., slot] · that assignment's row
template <class B, class T>
Variable<B, T> combine(Recorder<B>& tape, const Variable<B, T>& rows,
                       const Variable<B, Wide<T>>& weights, const Assignments& from) {
  const Index k = from.k;
  const Index width = rows.shape().width();
  const auto y = output<T>(tape, weights.shape().with(-1, width), rows, weights);
  for_each_row<B>(
      y.shape().rows(), k * width,
      ToTokens<T>{{k, width, from.row_of, weights.data(), rows.data(), {y.mutable_data()}}});
  tape.record("combine", y, [=](const T* dy) {
    if (const auto sink = rows.grad_sink()) {
      for_each_row<B>(weights.size(), width,
                      ToExperts<T>{{k, width, from.order, weights.data(), dy, sink}});
    }
    if (const auto sink = weights.grad_sink()) {
      for_each_row<B>(weights.size(), width,
                      WeightGradient<T>{k, width, from.row_of, rows.data(), dy, sink});
    }
  });
  return y;
}

}  // namespace detail

/// The tokens' choices, sorted by expert. Like a variable, it is valid until its tape is cleared.
template <class B>
class ExpertOrder {
 public:
  /// Each token goes to the experts in its row of indices[..., k].
  template <Operand I>
  ExpertOrder(Recorder<B>& tape, const I& indices, Index experts) {
    static_assert(std::same_as<ScalarOf<I>, std::int32_t>, "the indices must be std::int32_t");
    indices_ = tape.use(indices);
    require(shape().rank() > 0 && shape().width() > 0, "ExpertOrder: the indices have shape ",
            shape(), ", but must be [..., k] with k at least 1");
    detail::require_positive("ExpertOrder", "experts", experts);
    detail::check_ids("ExpertOrder: index", indices_, experts, false);
    sorted_ = detail::assign(tape, detail::sort_ids(tape, indices_, experts), shape().width());
  }

  /// That of the indices.
  const Shape& shape() const { return indices_.shape(); }
  Index experts() const { return std::ssize(sorted_.starts) - 1; }

  /// How many tokens each expert got.
  std::vector<Index> loads() const {
    static_cast<void>(indices_.data());  // throws if the tape was cleared
    return sorted_.loads();
  }

  /// For ops. It throws unless the order is of this tape's present step.
  const detail::Assignments& on(Recorder<B>& tape) const {
    tape.use(indices_);
    return sorted_;
  }

 private:
  Variable<B, std::int32_t> indices_;
  detail::Assignments sorted_;
};

/// x[..., width] as rows [tokens · k, width]: a copy of each token for each of its experts, with
/// the first expert's rows first.
template <class B, Operand X>
auto dispatch(Recorder<B>& tape, const X& x, const ExpertOrder<B>& order) {
  require(x.shape().rank() > 0 && x.shape().rows() == order.shape().rows(),
          "dispatch: the input has shape ", x.shape(), " and the indices ", order.shape(),
          ", but they must have as many tokens");
  return detail::dispatch(tape, tape.use(x), order.on(tape));
}

/// Takes rows [tokens · k, width] back to their tokens: y[..., :] = Σ weights[..., j] · the row of
/// the token's j-th expert. The weights have the indices' shape, and the type T or Wide<T>.
template <class B, Operand X, Operand W>
auto combine(Recorder<B>& tape, const X& rows, const W& weights, const ExpertOrder<B>& order) {
  using A = Wide<ScalarOf<X>>;
  static_assert(detail::check_same_scalar<A, Wide<ScalarOf<W>>>());
  require(weights.shape() == order.shape(), "combine: the weights have shape ", weights.shape(),
          ", but the indices ", order.shape());
  require(rows.shape().rank() == 2 && rows.shape().rows() == order.shape().size(),
          "combine: the rows have shape ", rows.shape(), ", but must be [", order.shape().size(),
          ", width]");
  return detail::combine(tape, tape.use(rows), cast<A>(tape, weights), order.on(tape));
}

}  // namespace hyperexpert
