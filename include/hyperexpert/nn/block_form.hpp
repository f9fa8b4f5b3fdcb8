#pragma once

// How a real model's feed-forward block is described: a form, and tensors by name.

#include <array>
#include <charconv>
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
  Index groups = 1;              // the experts lie in equal groups, in order,
  Index top_groups = 1;          // and a token chooses within this many,
  Index group_best = 1;          // ranked by the sum of this many of their best scores
  double router_norm_scale = 1;  // of router_norm's output

  bool operator==(const BlockForm&) const = default;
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
    } else if constexpr (!std::same_as<Leaf, detail::DropoutStream>) {
      all.emplace(path.str(), leaf);
    }
  });
  return all;
}

namespace detail {

template <class B, class T>
NamedTensors<B, T> cloned(NamedTensors<B, T> tensors) {
  for (auto& entry : tensors) entry.second = entry.second.clone();
  return tensors;
}

/// number(name, field) or choice(name, field, the names of its values) for each of a form's fields,
/// as files spell them.
template <class Form, class Number, class Choice>
void for_each_form_field(Form& form, const Number& number, const Choice& choice) {
  using Names = std::initializer_list<std::string_view>;
  number("d", form.d);
  choice("norm", form.norm, Names{"rms", "layer", "none"});
  number("eps", form.eps);
  number("norm_offset", form.norm_offset);
  choice("activation", form.activation, Names{"silu", "gelu", "gelu_tanh", "relu", "clamped_silu"});
  number("multiplier", form.multiplier);
  number("top_k", form.top_k);
  choice("scores", form.sigmoid_scores, Names{"softmax", "sigmoid"});
  number("renormalize", form.renormalize);
  number("routed_scale", form.routed_scale);
  number("groups", form.groups);
  number("top_groups", form.top_groups);
  number("group_best", form.group_best);
  number("router_norm_scale", form.router_norm_scale);
}

/// A JSON object, with each number in the fewest digits that read back exactly.
HX_COLD std::string form_text(const BlockForm& form) {
  std::string fields;
  const auto add = [&](const char* name, const std::string& value) {
    fields += concat(fields.empty() ? "\"" : ", \"", name, "\": ", value);
  };
  for_each_form_field(
      form,
      [&]<class Value>(const char* name, Value value) {
        if constexpr (std::same_as<Value, bool>) {
          add(name, value ? "true" : "false");
        } else {
          std::array<char, 32> text{};
          add(name,
              {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr});
        }
      },
      [&](const char* name, auto value, const auto& names) {
        add(name, concat('"', names.begin()[static_cast<int>(value)], '"'));
      });
  return concat('{', fields, '}');
}

/// A small vector of a teacher's, which may be absent. It is saved with its block, and is a
/// parameter only once someone asks to train it.
template <class B, class T>
class BlockVector {
 public:
  explicit BlockVector(const std::optional<Tensor<B, T>>& values) {
    if (!values) return;
    parameter_.emplace(*values);
    parameter_->set_frozen(true);
  }

  explicit operator bool() const { return parameter_.has_value(); }
  Variable<B, T> on(Recorder<B>& tape) const { return tape.use(*parameter_); }

  void make_parameter() {
    if (parameter_ && !std::exchange(is_parameter_, true)) parameter_->set_frozen(false);
  }

  void visit(auto&& member) const {
    if (parameter_) is_parameter_ ? member("", *parameter_) : member("", parameter_->value());
  }

 private:
  std::optional<Parameter<B, T>> parameter_;
  bool is_parameter_ = false;
};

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
