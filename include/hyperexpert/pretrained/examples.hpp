#pragma once

// The file that `hyperexpert tokenize` writes.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/io/weights.hpp"
#include "hyperexpert/models/decoder.hpp"
#include "hyperexpert/models/packing.hpp"
#include "hyperexpert/pretrained/token_ids.hpp"

namespace hyperexpert {

/// Examples of unequal lengths, on the host. Copies and parts share the tokens, and an Example
/// lasts while any of them does.
class Examples {
 public:
  /// From safetensors with `ids` and `targets` [tokens], and `bounds` [examples + 1]. Every token
  /// must be in the model's vocabulary.
  HX_COLD Examples(const std::filesystem::path& path, const DecoderOptions& model) {
    const Safetensors file(path);
    detail::require_known_version(file);
    const std::vector<Index> bounds = read<Index>(file, "bounds");
    tokens_ = std::make_shared<const Tokens>(
        Tokens{read<std::int32_t>(file, "ids"), read<std::int32_t>(file, "targets")});
    const auto& [ids, targets] = *tokens_;
    require(ids.size() == targets.size(), file.path(), ": it has ", ids.size(), " ids, but ",
            targets.size(), " targets");
    require(!bounds.empty() && bounds.front() == 0 && bounds.back() == std::ssize(ids) &&
                std::is_sorted(bounds.begin(), bounds.end()),
            file.path(), ": its bounds must rise from 0 to the number of ids, ", ids.size());
    for (std::size_t i = 0; i < ids.size(); ++i) {
      detail::require_in_vocabulary(file.path(), ids[i], static_cast<Index>(i), model);
      if (targets[i] != ignore_index)
        detail::require_in_vocabulary(file.path(), targets[i], static_cast<Index>(i), model);
    }
    for (std::size_t i = 1; i < bounds.size(); ++i) {
      const auto first = static_cast<std::size_t>(bounds[i - 1]);
      auto end = static_cast<std::size_t>(bounds[i]);
      while (end > first && targets[end - 1] == ignore_index) --end;  // no loss depends on these
      if (end == first) continue;
      all_.push_back({std::span(ids).subspan(first, end - first),
                      std::span(targets).subspan(first, end - first)});
    }
    require(!all_.empty(), file.path(), ": it has no target to train on");
  }

  Index size() const { return std::ssize(all_); }
  std::span<const Example> all() const { return all_; }

  Index tokens() const {
    Index count = 0;
    for (const Example& example : all_) count += std::ssize(example.ids);
    return count;
  }

  /// The same for the same examples in the same order.
  std::string fingerprint() const {
    std::uint64_t hash = 0;
    for (const Example& example : all_) hash = mixed(mixed(hash, example.ids), example.targets);
    return std::to_string(hash);
  }

  /// Those to train on, and a share of the different ones, up to `most`, to hold out. The choice
  /// goes by each example's hash, so it does not depend on their order, and equal examples stay on
  /// one side.
  HX_COLD std::pair<Examples, Examples> split(double share, Index most) const {
    require(share >= 0 && share < 1 && most >= 0, "Examples: cannot hold out a share of ", share,
            ", up to ", most);
    std::vector<std::uint64_t> hashes;
    hashes.reserve(all_.size());
    for (const Example& example : all_) hashes.push_back(mixed(0, example.ids));
    std::vector<std::uint64_t> distinct = hashes;
    std::sort(distinct.begin(), distinct.end());
    distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
    const Index count =
        std::min(static_cast<Index>(share * static_cast<double>(distinct.size())), most);
    std::pair parts{Examples(tokens_), Examples(tokens_)};
    for (std::size_t i = 0; i < all_.size(); ++i) {
      const bool held_out = hashes[i] < distinct[static_cast<std::size_t>(count)];
      (held_out ? parts.second : parts.first).all_.push_back(all_[i]);
    }
    return parts;
  }

  /// Step number `step`'s, from 0. The steps pass over all examples again and again, each time in a
  /// new order, which is a function of the seed alone.
  std::vector<Example> batch(Index step, Index count, std::uint64_t seed = 0) const {
    require(step >= 0 && count > 0 && size() > 0, "Examples: there is no batch of ", count,
            " at step ", step, " from ", size(), " examples");
    std::vector<Example> chosen;
    std::vector<Example> order;
    for (Index at = step * count; at < (step + 1) * count; ++at) {
      if (order.empty() || at % size() == 0) {
        order = all_;
        Rng rng(detail::random_bits(seed, static_cast<std::uint64_t>(at / size())));
        rng.shuffle(order);
      }
      chosen.push_back(order[static_cast<std::size_t>(at % size())]);
    }
    return chosen;
  }

 private:
  struct Tokens {
    std::vector<std::int32_t> ids;
    std::vector<std::int32_t> targets;
  };

  explicit Examples(std::shared_ptr<const Tokens> tokens) : tokens_(std::move(tokens)) {}

  template <class T>
  static std::vector<T> read(const Safetensors& file, const char* name) {
    require(file.contains(name) && file.shape(name).rank() == 1, file.path(),
            ": it has no vector '", name, "'; write the examples with `hyperexpert tokenize`");
    std::vector<T> values(static_cast<std::size_t>(file.shape(name).size()));
    file.read_rows(name, 0, 1, values.data());
    return values;
  }

  static std::uint64_t mixed(std::uint64_t hash, std::span<const std::int32_t> tokens) {
    for (const std::int32_t token : tokens)
      hash = detail::random_bits(hash, static_cast<std::uint32_t>(token));
    return detail::random_bits(hash, tokens.size());
  }

  std::shared_ptr<const Tokens> tokens_;
  std::vector<Example> all_;
};

/// The examples in a file that `hyperexpert tokenize` wrote for this model.
template <class B, class T>
Examples read_examples(const std::filesystem::path& path, const Decoder<B, T>& model) {
  return {path, model.options()};
}

}  // namespace hyperexpert
