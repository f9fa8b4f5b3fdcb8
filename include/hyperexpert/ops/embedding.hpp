#pragma once

#include "hyperexpert/ops/ids.hpp"

namespace hyperexpert {
namespace detail {

template <class T>
struct LookUp {
  T* y;
  WeightPointer<T> table;
  const std::int32_t* ids;
  Index count;
  Index width;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const auto entry = table + (ids[row] >= 0 && ids[row] < count ? ids[row] : 0) * width;
    team.for_each(width, [&](Index i) { y[row * width + i] = static_cast<T>(entry[i]); });
  }
};

/// Each entry sums its own tokens, in order: no atomics, and an unused entry gets zeros.
template <class T>
struct LookUpBackward {
  Sink<T> d_table;
  const T* dy;
  SortByKey tokens;
  Index width;
  Index padding_id;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index entry) const {
    const Index* rows = tokens.order + tokens.starts[entry];
    team.column_sums(
        entry == padding_id ? 0 : tokens.starts[entry + 1] - tokens.starts[entry], width,
        [&](Index j, Index i) { return widen(dy[rows[j] * width + i]); },
        [&](Index i, Wide<T> sum) { d_table.put(entry * width + i, sum); });
  }
};

}  // namespace detail

/// y[..., :] = table[ids[...], :]. A padding id's entry gets no gradient from it, as in PyTorch.
template <class B, Operand Ids, Operand W>
auto embedding(Recorder<B>& tape, const Ids& token_ids, const W& weight, Index padding_id = -1) {
  using T = ScalarOf<W>;
  static_assert(std::same_as<ScalarOf<Ids>, std::int32_t>, "ids must be a tensor of std::int32_t");
  const auto ids = tape.use(token_ids);
  const auto table = tape.use(weight);
  require(table.shape().rank() == 2 && table.size() > 0, "embedding: the table has shape ",
          table.shape(), ", but must be [count, width] and not empty");
  const Index count = table.shape()[0];
  const Index width = table.shape()[1];
  detail::check_ids("embedding: the id", ids, count, false);

  const auto y = output<T>(tape, ids.shape().appended(width), table);
  for_each_row<B>(ids.size(), width,
                  detail::LookUp<T>{y.mutable_data(), table.weights(), ids.data(), count, width});
  tape.record("embedding", y, [=, &tape](const T* dy) {
    const detail::SortByKey tokens = detail::sort_ids(tape, ids, count);
    for_each_row<B>(count, width,
                    detail::LookUpBackward<T>{table.grad_sink(), dy, tokens, width, padding_id});
  });
  return y;
}

}  // namespace hyperexpert
