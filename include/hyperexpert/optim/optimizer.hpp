#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/core/factories.hpp"
#include "hyperexpert/optim/trained.hpp"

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

/// rule(trained) updates a parameter itself, or returns a kernel body for each of its elements. One
/// launch then covers all the parameters.
template <class B, class Trained, class Rule>
class RuleUpdater final : public Updater {
 public:
  explicit RuleUpdater(Rule rule) : rule_(std::move(rule)) {}

  HX_COLD void add(Trained trained, double lr_scale) {
    entries_.emplace_back(std::move(trained), lr_scale);
    if (launches_.capacity() < entries_.size()) launches_.reserve(2 * entries_.size());
  }

  void zero_grad() override {
    for (auto& entry : entries_) entry.first.parameter.zero_grad();
  }

  void step(double lr) override {
    launches_.clear();
    for (auto& [trained, lr_scale] : entries_) {
      // Also with no gradient yet, so that an expert's first token allocates nothing.
      if (!trained.parameter.frozen() || trained.parameter.has_grad()) trained.allocate();
      if (!trained.parameter.has_grad()) continue;
      trained.zero_unused_moments();
      ++trained.steps;
      trained.lr = lr * lr_scale;
      if constexpr (std::is_void_v<Body>) {
        rule_(trained);
      } else {
        launches_.push_back(elements<B>(trained.parameter.size(), rule_(trained)));
      }
    }
    if constexpr (!std::is_void_v<Body>) run<B>(RowsBatch<Elements<B, Body>>{launches_});
  }

  HX_COLD void expose(OptimizerState& state) override {
    for (auto& entry : entries_) entry.first.expose(state);
  }

 private:
  using Body = std::invoke_result_t<Rule&, Trained&>;

  Rule rule_;
  std::list<std::pair<Trained, double>> entries_;
  std::vector<std::conditional_t<std::is_void_v<Body>, char, Rows<Elements<B, Body>>>> launches_;
};

}  // namespace detail

/// What all optimizers share. One holds handles to the parameters, never the model, and skips a
/// parameter that has no gradient: no decay, and no step counted. A frozen one takes no memory.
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

  /// choose(name, parameter) for each parameter. It calls `add` with the rule that trains it.
  template <class M, class Options, class Choose>
  HX_COLD void collect(const M& model, const Options& options, const Choose& choose) {
    detail::require_rate(name_, "weight_decay", options.weight_decay);
    for (const ParameterGroup& group : options.groups) {
      require(static_cast<bool>(group.matches), name_, ": a parameter group has no `matches`");
      detail::require_rate(name_, "a group's weight_decay", group.weight_decay.value_or(0));
      detail::require_rate(name_, "a group's lr_scale", group.lr_scale);
    }
    for_each_parameter(model, choose);
    detail::for_each_parameter_path(
        model, [&]<class B, class T>(const auto& /*path*/, Parameter<B, T>& /*parameter*/) {
          detail::require_memory<B>("training this model", bytes_);
        });
  }

  /// Trains the parameter by the rule, with its group's settings and the named moments.
  template <class Moment, class B, class T, class Options, class Rule>
  HX_COLD void add(std::string_view name, const Parameter<B, T>& parameter, const Options& options,
                   const std::vector<std::string>& moments, const Rule& rule) {
    if (parameter.is_int8()) return;
    using Trained = TrainedParameter<B, T, Moment>;
    using Updater = detail::RuleUpdater<B, Trained, Rule>;
    ParameterGroup settings;
    for (const ParameterGroup& group : options.groups) {
      if (!settings.matches && group.matches(name, parameter.shape())) settings = group;
    }
    const std::size_t state = sizeof(T) + (moments.size() + Trained::has_master) * sizeof(Moment);
    bytes_ += static_cast<double>(parameter.size()) *
              static_cast<double>(sizeof(T) + (parameter.frozen() ? 0 : state));

    // Parameters with elements in common take turns, since one launch would race on them.
    const bool alone = !parameter.frozen() &&
                       overlaps_another(parameter.value().data(), parameter.value().bytes());
    require(!alone || !Trained::has_master, name_, ": '", name, "' has elements in common with ",
            "another bfloat16 parameter, so their master weights would undo each other's steps; ",
            "let both layers hold one Parameter");
    Updater* updater = nullptr;
    for (const auto& existing : updaters_) {
      if (updater == nullptr && !alone) updater = dynamic_cast<Updater*>(existing.get());
    }
    if (updater == nullptr)
      updater =
          static_cast<Updater*>(updaters_.emplace_back(std::make_unique<Updater>(rule)).get());
    const double decay = settings.weight_decay.value_or(options.weight_decay);
    updater->add(Trained(std::string(name), parameter, decay, moments), settings.lr_scale);
  }

 private:
  HX_COLD bool overlaps_another(const void* data, std::size_t bytes) {
    const auto begin = reinterpret_cast<std::uintptr_t>(data);
    bool found = false;
    for (const auto& [first, end] : extents_)
      found = found || (begin < end && first < begin + bytes);
    if (bytes > 0) extents_.emplace_back(begin, begin + bytes);
    return found && bytes > 0;
  }

  const char* name_;
  double lr_ = 0;
  double bytes_ = 0;  // of weights, gradients and state
  std::vector<std::pair<std::uintptr_t, std::uintptr_t>> extents_;
  std::vector<std::unique_ptr<detail::Updater>> updaters_;
};

struct CustomOptimizerOptions {
  double lr = 1e-3;
  double weight_decay = 0;  // for the rule to apply
  std::vector<ParameterGroup> groups{};
  std::vector<std::string> moments{};  // their names in a checkpoint
};

/// An optimizer of one's own. Each step calls rule(TrainedParameter<B, T>&) for every parameter
/// that has a gradient. The rule returns a kernel body(i) for the elements, or updates them itself.
class CustomOptimizer : public Optimizer {
 public:
  using Options = CustomOptimizerOptions;

  template <class M, class Rule>
  CustomOptimizer(const M& module, const Options& options, Rule rule)
      : Optimizer("CustomOptimizer", options.lr) {
    Metadata taken{{"", ""}, {"steps", ""}, {"master", ""}};
    for (const std::string& moment : options.moments) {
      require(taken.emplace(moment, "").second, "CustomOptimizer: a moment cannot be called '",
              moment, "'; the names must differ from each other, and from steps and master");
    }
    collect(module, options, [&]<class B, class T>(std::string_view name, Parameter<B, T>& p) {
      add<Wide<T>>(name, p, options, options.moments, rule);
    });
  }
};

}  // namespace hyperexpert
