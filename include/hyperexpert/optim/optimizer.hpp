#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/core/any_tensor.hpp"
#include "hyperexpert/core/factories.hpp"

namespace hyperexpert {

/// Settings for the parameters that `matches` picks. The first group that matches applies.
struct ParameterGroup {
  std::function<bool(std::string_view name, const Shape& shape)> matches{};
  std::optional<double> weight_decay{};  // the optimizer's, if not given
  double lr_scale = 1;
};

/// Picks biases and norm weights, which are usually not decayed.
inline bool is_vector(std::string_view /*name*/, const Shape& shape) { return shape.rank() < 2; }

namespace detail {

/// Is shown what a checkpoint holds of an optimizer. Writing through those restores the optimizer.
class OptimizerState {
 public:
  virtual void add(const std::string& name, const AnyTensor& tensor) = 0;
  virtual void add(const std::string& name, Index* counter) = 0;

 protected:
  ~OptimizerState() = default;
};

/// A parameter as a kernel updates it. Small steps would vanish in bfloat16, so its true value
/// lives in a float master copy.
template <class T>
struct Weights {
  T* value;
  Wide<T>* master;  // the same memory as `value`, unless T is bfloat16

  HX_KERNEL Wide<T> get(Index i) const { return master[i]; }
  HX_KERNEL void set(Index i, Wide<T> weight) const {
    master[i] = weight;
    if constexpr (!std::same_as<T, Wide<T>>) value[i] = static_cast<T>(weight);
  }
};

/// What every optimizer keeps for a parameter.
template <class B, class T>
class Trained {
 public:
  std::string name;
  Parameter<B, T> parameter;
  double weight_decay;
  double lr_scale;
  Index steps = 0;

  Trained(std::string_view dotted_name, Parameter<B, T> handle, double decay, double scale)
      : name(dotted_name), parameter(std::move(handle)), weight_decay(decay), lr_scale(scale) {}

  /// Counts as a write. The master copy is renewed if someone else has written, as `load` does.
  Weights<T> weights() {
    Tensor<B, T> value = parameter.value();
    if constexpr (std::same_as<T, Wide<T>>) {
      T* data = value.mutable_data();
      return {data, data};
    } else {
      Wide<T>* wide = master().mutable_data();
      T* data = value.mutable_data();
      version_ = value.version();
      return {data, wide};
    }
  }

  /// The weights at their full precision.
  Tensor<B, Wide<T>> master() {
    Tensor<B, T> value = parameter.value();
    if constexpr (std::same_as<T, Wide<T>>) {
      return value;
    } else {
      if (master_.shape() != value.shape()) master_ = master_.uninitialized(value.shape());
      if (version_ != value.version())
        convert<B>(master_.mutable_data(), value.data(), value.size());
      version_ = value.version();
      return master_;
    }
  }

  HX_COLD void expose(OptimizerState& state, bool with_master = true) {
    state.add(name + ".steps", &steps);
    if (with_master && !std::same_as<T, Wide<T>>) state.add(name + ".master", master());
  }

 private:
  Tensor<B, Wide<T>> master_;
  std::optional<std::uint64_t> version_;
};

/// An optimizer's rule over its parameters of one back end and scalar type.
class Updater {
 public:
  Updater() = default;
  Updater(const Updater&) = delete;
  Updater& operator=(const Updater&) = delete;
  virtual ~Updater() = default;

  virtual void zero_grad() = 0;
  virtual void step(double lr) = 0;
  virtual void expose(OptimizerState& state) = 0;
};

/// An Updater whose Rule is elementwise, so that one launch covers all its parameters. A Rule is
/// built for each parameter, holds its moments, and gives each step's kernel body.
template <class B, class T, class Rule>
class ElementwiseUpdater final : public Updater {
 public:
  template <class Options>
  HX_COLD void add(Trained<B, T> trained, const Options& options) {
    entries_.emplace_back(std::move(trained), options);
    launches_ = std::make_unique<Rows<Body>[]>(entries_.size());
  }

  void zero_grad() override {
    for (auto& [trained, rule] : entries_) trained.parameter.zero_grad();
  }

  void step(double lr) override {
    std::size_t count = 0;
    for (auto& [trained, rule] : entries_) {
      if (!trained.parameter.has_grad()) continue;
      ++trained.steps;
      launches_[count++] =
          elements<B>(trained.parameter.size(), rule.body(trained, lr * trained.lr_scale));
    }
    run<B>(RowsBatch<Body>{{launches_.get(), count}});
  }

  HX_COLD void expose(OptimizerState& state) override {
    for (auto& [trained, rule] : entries_) rule.expose(trained, state);
  }

 private:
  using Body = Elements<B, typename Rule::Body>;

  struct Entry {
    Trained<B, T> trained;
    Rule rule;

    template <class Options>
    Entry(Trained<B, T>&& parameter, const Options& options)
        : trained(std::move(parameter)), rule(trained, options) {}
  };

  std::list<Entry> entries_;
  std::unique_ptr<Rows<Body>[]> launches_;
};

}  // namespace detail

/// What all optimizers share. One holds handles to the parameters, never the model, and skips a
/// parameter that has no gradient: no decay, and no step counted.
class Optimizer {
 public:
  /// Touches no memory: the next backward pass assigns the gradients.
  void zero_grad() {
    for (const auto& updater : updaters_) updater->zero_grad();
  }

  void step() {
    for (const auto& updater : updaters_) updater->step(lr_);
  }

  double lr() const { return lr_; }
  void set_lr(double lr) {
    detail::require_rate(name_, "lr", lr);
    lr_ = lr;
  }

  /// For checkpoints. To restore, load the model's weights first, and then write through this.
  friend void expose_state(Optimizer& optimizer, detail::OptimizerState& state) {
    for (const auto& updater : optimizer.updaters_) updater->expose(state);
  }

 protected:
  Optimizer(const char* name, double lr) : name_(name) { set_lr(lr); }

  /// add(Trained<B, T>) for each parameter, with its group's settings. `state_values` is how many
  /// Wide<T> the optimizer keeps for each weight.
  template <class M, class Options, class Add>
  HX_COLD void collect(const M& model, const Options& options, double state_values,
                       const Add& add) {
    detail::require_rate(name_, "weight_decay", options.weight_decay);
    for (const ParameterGroup& group : options.groups) {
      require(static_cast<bool>(group.matches), name_, ": a parameter group has no `matches`");
      detail::require_rate(name_, "a group's weight_decay", group.weight_decay.value_or(0));
      detail::require_rate(name_, "a group's lr_scale", group.lr_scale);
    }
    const auto count = static_cast<double>(count_parameters(model));
    for_each_parameter(
        model, [&]<class B, class T>(std::string_view name, Parameter<B, T>& parameter) {
          detail::require_memory<B>("training this model",
                                    count * (2 * sizeof(T) + state_values * sizeof(Wide<T>)));
          ParameterGroup settings;
          for (const ParameterGroup& group : options.groups) {
            if (!settings.matches && group.matches(name, parameter.shape())) settings = group;
          }
          add(detail::Trained<B, T>(name, parameter,
                                    settings.weight_decay.value_or(options.weight_decay),
                                    settings.lr_scale));
        });
  }

  /// The one updater of this type, made on first use.
  template <class U>
  U& updater() {
    for (const auto& existing : updaters_) {
      if (auto* found = dynamic_cast<U*>(existing.get())) return *found;
    }
    return static_cast<U&>(*updaters_.emplace_back(std::make_unique<U>()));
  }

 private:
  const char* name_;
  double lr_ = 0;
  std::vector<std::unique_ptr<detail::Updater>> updaters_;
};

}  // namespace hyperexpert
