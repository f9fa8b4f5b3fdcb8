#pragma once

// A language model's mean loss over the targets of some examples. Every rank passes all the
// examples, and computes its share of them, packed into rows.

#include <algorithm>
#include <span>
#include <vector>

#include "hyperexpert/autodiff/tape.hpp"
#include "hyperexpert/models/decoder.hpp"
#include "hyperexpert/models/packing.hpp"
#include "hyperexpert/mpi/communicator.hpp"

namespace hyperexpert {
namespace detail {

/// An example that is longer than `row_length` makes the rows so long.
template <class B>
std::vector<PackedRow<B>> own_rows(std::span<const Example> examples, Index row_length,
                                   const Communicator& ranks) {
  Index answers = 0;
  for (const Example& example : examples) {
    answers += std::ssize(example.targets) - std::ranges::count(example.targets, ignore_index);
    row_length = std::max<Index>(row_length, std::ssize(example.ids));
  }
  require(answers > 0, "none of the ", examples.size(), " examples has a target");
  const Share own = ranks.share(std::ssize(examples));
  if (own.count == 0) return {};
  auto rows = pack<B>(
      examples.subspan(static_cast<std::size_t>(own.first), static_cast<std::size_t>(own.count)),
      row_length);
  std::erase_if(rows, [](const PackedRow<B>& row) { return row.answers == 0; });
  for (auto& row : rows)
    row.share = static_cast<double>(row.answers) / static_cast<double>(answers);
  return rows;
}

}  // namespace detail

/// Adds this rank's terms of the gradients, a row at a time, and returns its term of the loss, as
/// StepPlan's `differentiate` must.
template <class B, class T>
double backpropagate(const Decoder<B, T>& model, GrowingTape<B>& tape,
                     std::span<const Example> examples, Index row_length,
                     const Communicator& ranks = {}) {
  double sum = 0;
  for (const PackedRow<B>& row : detail::own_rows<B>(examples, row_length, ranks)) {
    tape.clear();
    const auto loss = model(tape, row).loss;
    tape.backward(loss);
    sum += loss.item();
  }
  return sum;
}

/// The whole loss, on every rank, with no tape.
template <class B, class T>
double mean_loss(const Decoder<B, T>& model, std::span<const Example> examples, Index row_length,
                 const Communicator& ranks = {}) {
  double sum = 0;
  for (const PackedRow<B>& row : detail::own_rows<B>(examples, row_length, ranks))
    sum += model(row).loss.item();
  return ranks.sum(sum);
}

}  // namespace hyperexpert
