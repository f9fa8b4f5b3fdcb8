#pragma once

// How a real model's feed-forward block is described: a form, and tensors by name.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "hyperexpert/nn/linear.hpp"

namespace hyperexpert {

enum class InputNorm : std::uint8_t { rms, layer, none };

/// `clamped_silu` is gpt-oss's rule, for gated blocks only.
enum class Activation : std::uint8_t { silu, gelu, gelu_tanh, relu, clamped_silu };

/// What a block's tensors do not say.
struct BlockForm {
  Index d = 0;
  InputNorm norm = InputNorm::rms;  // every other norm of the block is an RMS norm
  double eps = 1e-6;
  double norm_offset = 0;  // each norm scales by norm_offset + weight
  Activation activation = Activation::silu;
  double multiplier = 1;        // of the block's change
  Index top_k = 0;              // routed experts for a token; 0 in a dense block
  bool sigmoid_scores = false;  // in place of a softmax
  bool renormalize = false;     // whether a token's weights are made to sum to 1
  double routed_scale = 1;
  Index groups = 1;      // the experts lie in equal groups, in order,
  Index top_groups = 1;  // and a token chooses within this many,
  Index group_best = 1;  // ranked by the sum of this many of their best scores
};

template <class B, class T>
using NamedTensors = std::map<std::string, Tensor<B, T>>;

/// Handles to a module's parameters and other tensors.
template <class B, class T, class M>
NamedTensors<B, T> named_tensors(const M& module) {
  NamedTensors<B, T> all;
  detail::for_each_leaf(module, [&]<class Leaf>(const detail::Path& path, const Leaf& leaf) {
    if constexpr (std::same_as<Leaf, Parameter<B, T>>) {
      all.emplace(path.str(), leaf.value());
    } else {
      all.emplace(path.str(), leaf);
    }
  });
  return all;
}

namespace detail {

/// Hands each of a block's tensors to the part that it belongs to, and checks its shape.
template <class B, class T>
class BlockTensors {
 public:
  explicit BlockTensors(NamedTensors<B, T> tensors) : left_(std::move(tensors)) {}

  bool has(const std::string& part) const { return left_.contains(part + ".weight"); }

  /// Empty if there is none.
  std::string name_starting_with(std::string_view prefix) const {
    const auto found = left_.lower_bound(std::string(prefix));
    return found != left_.end() && found->first.starts_with(prefix) ? found->first : "";
  }

  /// The first dimension of the part's weight.
  Index outputs(const std::string& part) const {
    require(has(part) && left_.at(part + ".weight").shape().rank() == 2, "HyperBlock: the matrix ",
            part, ".weight is missing");
    return left_.at(part + ".weight").shape()[0];
  }

  std::optional<Tensor<B, T>> take(const std::string& name, const Shape& shape) {
    auto node = left_.extract(name);
    if (!node) return std::nullopt;
    require(node.mapped().shape() == shape, "HyperBlock: ", name, " has shape ",
            node.mapped().shape(), ", but the other tensors need ", shape);
    return node.mapped();
  }

  Linear<B, T> linear(const std::string& part, Index out, Index in) {
    outputs(part);
    return {*take(part + ".weight", {out, in}), take(part + ".bias", {out})};
  }

  void require_all_taken() const {
    if (!left_.empty())
      fail("HyperBlock: a block of this form has no use for ", left_.begin()->first);
  }

 private:
  NamedTensors<B, T> left_;
};

}  // namespace detail
}  // namespace hyperexpert
