#pragma once

// Putting adapters on a Decoder's matrices, and merging them in.

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "hyperexpert/models/decoder.hpp"

namespace hyperexpert {

/// A matrix W then acts as W + (alpha / rank) · B A. The defaults are peft's.
struct LoraOptions {
  Index rank = 8;
  double alpha = 8;
  /// Names such as "down_proj", ends of names such as "layers.3.self_attn.q_proj", or "all-linear".
  std::vector<std::string> targets{"q_proj", "v_proj"};
  double dropout = 0;            // of the adapters' inputs
  bool rank_stabilized = false;  // divide alpha by √rank
};

namespace detail {

inline constexpr std::array<std::string_view, 7> adaptable_names{
    "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj",
    "mlp.gate_proj",    "mlp.up_proj",      "mlp.down_proj"};

/// A matrix that can take an adapter.
template <class B, class T>
struct Adaptable {
  Index layer;
  std::string_view name;  // one of `adaptable_names`
  Linear<B, T>* matrix;

  bool is_named(const std::string& target) const {
    return target == "all-linear" ||
           concat(".model.layers.", layer, '.', name).ends_with('.' + target);
  }
};

/// Only the owner of a model that is not const may change them.
template <class B, class T>
std::vector<Adaptable<B, T>> adaptable_matrices(const Decoder<B, T>& model) {
  std::vector<Adaptable<B, T>> all;
  for (Index number = 0; const auto& layer : model.layers) {
    const auto& attention = layer.self_attn;
    const auto* mlp = layer.block() != nullptr ? &layer.block()->mlps.front() : nullptr;
    const std::array<const Linear<B, T>*, adaptable_names.size()> matrices{
        &attention.q_proj,
        &attention.k_proj,
        attention.v_proj ? &*attention.v_proj : nullptr,
        &attention.o_proj,
        mlp ? &mlp->gate : nullptr,
        mlp ? &mlp->up : nullptr,
        mlp ? &mlp->down : nullptr};
    for (std::size_t i = 0; i < matrices.size(); ++i) {
      if (matrices[i] != nullptr && matrices[i]->weight.size() > 0)
        all.push_back({number, adaptable_names[i], const_cast<Linear<B, T>*>(matrices[i])});
    }
    ++number;
  }
  return all;
}

/// Uniform within ±1 / √in, as peft draws it, and exact in T.
template <class B, class T>
Tensor<B, Wide<T>> first_adapter_weights(Index rank, Index in, Rng& rng) {
  std::vector<Wide<T>> values(static_cast<std::size_t>(rank * in));
  const double bound = 1 / std::sqrt(static_cast<double>(in));
  for (auto& value : values) value = widen(static_cast<T>(bound * (2 * rng.uniform() - 1)));
  return {{rank, in}, values};
}

/// An adapter's scale · b a, on the host.
template <class T>
class AdapterChange {
 public:
  template <class B>
  explicit AdapterChange(const Adapter<B, T>& adapter)
      : a_(adapter.values_of(adapter.a)),
        b_(adapter.values_of(adapter.b)),
        form_(adapter.form),
        in_(adapter.a.shape()[1]) {}

  bool is_finite() const {
    const auto finite = [](Wide<T> value) { return std::isfinite(value); };
    return std::all_of(a_.begin(), a_.end(), finite) && std::all_of(b_.begin(), b_.end(), finite);
  }

  /// To the matrix's elements first … first + count − 1, with one rounding.
  void add_to(T* values, Index first, Index count) const {
    const auto scale = static_cast<Wide<T>>(form_.scale());
    for (Index i = 0; i < count; ++i) {
      const Wide<T>* b = b_.data() + (first + i) / in_ * form_.rank;
      const Wide<T>* a = a_.data() + (first + i) % in_;
      Wide<T> sum = 0;
      for (Index j = 0; j < form_.rank; ++j) sum += b[j] * a[j * in_];
      values[i] = static_cast<T>(widen(values[i]) + scale * sum);
    }
  }

 private:
  std::vector<Wide<T>> a_;
  std::vector<Wide<T>> b_;
  AdapterForm form_;
  Index in_;
};

/// A weight that another layer holds too stays as it is for that one.
template <class B, class T>
void merge_adapter(Linear<B, T>& matrix, bool is_shared) {
  const AdapterChange<T> change(*matrix.adapter);
  const Shape shape = matrix.weight.shape();
  if (matrix.weight.is_int8()) {
    const auto read = [change, original = int8_matrix(matrix.weight)->original()](
                          void* to, Index first, Index count) {
      original(to, first, count);
      change.add_to(static_cast<T*>(to), first, count);
    };
    const Parameter<B, T> merged(Tensor<B, T>::uninitialized(shape));
    hold_in_int8(merged, std::make_shared<Int8Matrix<B, T>>(shape, read));
    matrix.weight = merged;
  } else {
    std::vector<T> values = matrix.weight.to_vector();
    change.add_to(values.data(), 0, shape.size());
    if (is_shared) {
      Parameter<B, T> own(Tensor<B, T>::uninitialized(shape));
      own.set_frozen(matrix.weight.frozen());
      matrix.weight = own;
    }
    matrix.weight.value().assign(values);
  }
  matrix.adapter.reset();
}

}  // namespace detail

/// Whether any of the model's matrices has an adapter.
template <class B, class T>
bool has_lora(const Decoder<B, T>& model) {
  const auto all = detail::adaptable_matrices(model);
  return std::any_of(all.begin(), all.end(),
                     [](const auto& own) { return own.matrix->adapter.has_value(); });
}

/// Gives each target, a matrix of attention or of a dense block, an adapter that starts at zero,
/// and freezes all else. Make optimizers after this.
template <class B, class T>
void add_lora(Decoder<B, T>& model, const LoraOptions& options, Rng& rng) {
  detail::require_positive("add_lora", "rank", options.rank);
  require(options.alpha > 0 && std::isfinite(options.alpha),
          "add_lora: alpha must be finite and above 0, but is ", options.alpha);
  require(options.dropout >= 0 && options.dropout < 1,
          "add_lora: dropout must be in [0, 1), but is ", options.dropout);
  require(!options.targets.empty(), "add_lora: there are no targets");
  require(!has_lora(model),
          "add_lora: the model has adapters already; train those further, or "
          "call hx::merge_lora first");
  const auto all = detail::adaptable_matrices(model);
  for (const std::string& target : options.targets) {
    if (std::any_of(all.begin(), all.end(), [&](const auto& own) { return own.is_named(target); }))
      continue;
    std::set<std::string_view> names;
    for (const auto& own : all) names.insert(own.name.substr(own.name.find('.') + 1));
    std::string list;
    for (const std::string_view name : names) list += detail::concat(name, ", ");
    detail::fail("add_lora: the target '", target,
                 "' is no matrix of this model's attention or "
                 "dense blocks; choose from ",
                 list, "or all-linear");
  }

  const detail::AdapterForm form{options.rank, options.alpha, options.dropout,
                                 options.rank_stabilized};
  set_frozen(model, true);
  for (const auto& own : all) {
    const auto names_it = [&](const std::string& target) { return own.is_named(target); };
    if (std::none_of(options.targets.begin(), options.targets.end(), names_it)) continue;
    const Shape& shape = own.matrix->weight.shape();
    const auto a = detail::first_adapter_weights<B, T>(form.rank, shape[1], rng);
    own.matrix->adapter.emplace(form, a, zeros<B, Wide<T>>({shape[0], form.rank}), rng);
  }
}

/// Adds each adapter to its matrix, and removes it. A matrix in 8 bits is rounded afresh from its
/// folder's values plus the adapter, and those are what a save writes. What was frozen stays so.
template <class B, class T>
void merge_lora(Decoder<B, T>& model) {
  require(has_lora(model), "merge_lora: the model has no adapters");
  const auto all = detail::adaptable_matrices(model);
  for (const auto& own : all) {
    require(!own.matrix->adapter || detail::AdapterChange<T>(*own.matrix->adapter).is_finite(),
            "merge_lora: the adapter of layers.", own.layer, '.', own.name,
            " is not finite, so nothing was merged");
  }
  std::multiset<const void*> holders;
  detail::for_each_leaf(model, [&]<class Leaf>(const detail::Path& /*path*/, const Leaf& leaf) {
    if constexpr (detail::is_instance<Leaf, Parameter>) holders.insert(leaf.identity());
  });
  for (const auto& own : all) {
    if (own.matrix->adapter)
      detail::merge_adapter(*own.matrix, holders.count(own.matrix->weight.identity()) > 1);
  }
}

}  // namespace hyperexpert
