#pragma once

// Examples of unequal lengths, end to end in rows, with no padding.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "hyperexpert/ops/ids.hpp"

namespace hyperexpert {

/// Two lists of one length, which it does not own.
struct Example {
  std::span<const std::int32_t> ids;
  std::span<const std::int32_t> targets;  // the token after each id, or `ignore_index`
};

/// One micro-batch. Each tensor is [1, tokens].
template <class B>
struct PackedRow {
  Tensor<B, std::int32_t> ids;
  Tensor<B, std::int32_t> positions;  // of each token in its own example
  Tensor<B, std::int32_t> targets;
  Index answers = 0;  // the targets that count
  double share = 1;   // of all answers of its step
};

/// Puts each of a step's examples into the first row that has room for it. The rows' losses sum to
/// the mean over all the examples' answers.
template <class B>
std::vector<PackedRow<B>> pack(std::span<const Example> examples, Index row_length) {
  detail::require_positive("pack", "row_length", row_length);
  struct Lists {
    std::vector<std::int32_t> ids, positions, targets;
    Index answers = 0;
  };
  std::vector<Lists> rows;
  Index all_answers = 0;
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const Example& example = examples[i];
    const Index length = std::ssize(example.ids);
    require(std::ssize(example.targets) == length, "pack: example ", i, " has ", length,
            " ids, but ", example.targets.size(), " targets");
    require(length <= row_length, "pack: example ", i, " has ", length,
            " tokens, but row_length is ", row_length);
    if (length == 0) continue;
    const auto fit = std::find_if(rows.begin(), rows.end(), [&](const Lists& row) {
      return std::ssize(row.ids) + length <= row_length;
    });
    Lists& row = fit != rows.end() ? *fit : rows.emplace_back();
    row.ids.insert(row.ids.end(), example.ids.begin(), example.ids.end());
    row.targets.insert(row.targets.end(), example.targets.begin(), example.targets.end());
    for (std::int32_t position = 0; position < length; ++position)
      row.positions.push_back(position);
    const Index answers =
        length - std::count(example.targets.begin(), example.targets.end(), ignore_index);
    row.answers += answers;
    all_answers += answers;
  }

  std::vector<PackedRow<B>> packed;
  packed.reserve(rows.size());
  for (const Lists& row : rows) {
    using Ids = Tensor<B, std::int32_t>;
    const Shape shape{1, std::ssize(row.ids)};
    const double share =
        static_cast<double>(row.answers) / static_cast<double>(std::max<Index>(all_answers, 1));
    packed.push_back({Ids(shape, row.ids), Ids(shape, row.positions), Ids(shape, row.targets),
                      row.answers, share});
  }
  return packed;
}

}  // namespace hyperexpert
