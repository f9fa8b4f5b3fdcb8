#pragma once

// What an optimizer keeps for one parameter.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/autodiff/parameter.hpp"
#include "hyperexpert/core/any_tensor.hpp"

namespace hyperexpert {
namespace detail {

/// Is shown what a checkpoint holds of an optimizer. Writing through those restores the optimizer.
class OptimizerState {
 public:
  virtual void add(const std::string& name, const AnyTensor& tensor) = 0;
  virtual void add(const std::string& name, Index* counter) = 0;

  /// What a load is about to write to that counter; nothing, when saving.
  virtual std::optional<Index> incoming(const std::string& /*name*/) const { return {}; }

 protected:
  ~OptimizerState() = default;
};

/// A master weight that still rounds to its value keeps the small steps that it has gathered.
struct RenewMaster {
  float* master;
  const bfloat16* value;
  bool all;

  HX_KERNEL void operator()(Index i) const {
    if (all || static_cast<bfloat16>(master[i]).bits != value[i].bits) master[i] = value[i];
  }
};

}  // namespace detail

/// A parameter as a kernel updates it. Small steps would vanish in bfloat16, so its true value
/// lives in a float master copy.
template <class T>
struct MasterWeights {
  T* value;
  Wide<T>* master;  // the same memory as `value`, unless T is bfloat16

  HX_KERNEL Wide<T> get(Index i) const { return master[i]; }
  HX_KERNEL void set(Index i, Wide<T> weight) const {
    master[i] = weight;
    if constexpr (!std::same_as<T, Wide<T>>) value[i] = static_cast<T>(weight);
  }
};

/// What an optimizer's rule is given for one parameter. The pointers are on the back end.
template <class B, class T, class Moment = Wide<T>>
class TrainedParameter {
 public:
  static constexpr bool has_master = !std::same_as<T, Moment>;

  std::string name;
  Parameter<B, T> parameter;
  double weight_decay;  // its group's
  double lr = 0;        // this step's rate, times its group's scale
  Index steps = 0;      // its updates so far, this one included

  TrainedParameter(std::string dotted_name, Parameter<B, T> handle, double decay,
                   std::vector<std::string> moments)
      : name(std::move(dotted_name)),
        parameter(std::move(handle)),
        weight_decay(decay),
        moment_names_(std::move(moments)) {
    if constexpr (has_master) master_ = adapter_master(parameter);
  }

  const T* gradient() const { return parameter.grad().data(); }

  /// A value for each weight, zero before the first update.
  Moment* moment(std::size_t which) {
    require(which < moments_.size(), "optimizer: its rule asks for moment ", which,
            ", but its options name ", moments_.size());
    return moments_[which].mutable_data();
  }

  /// Counts as a write.
  MasterWeights<T> weights() {
    Tensor<B, T> value = parameter.value();
    if constexpr (has_master) {
      renew_master();
      const MasterWeights<T> both{value.mutable_data(), master_.mutable_data()};
      version_ = value.version();
      return both;
    } else {
      T* data = value.mutable_data();
      return {data, data};
    }
  }

  // The rest is the optimizer's.

  void allocate() {
    while (moments_.size() < moment_names_.size())
      moments_.push_back(Tensor<B, Moment>::uninitialized(parameter.shape()));
    if (has_master && master_.shape() != parameter.shape())
      master_ = master_.uninitialized(parameter.shape());
  }

  void zero_unused_moments() {
    if (steps > 0) return;
    for (auto& moment : moments_) B::zero(moment.mutable_data(), moment.bytes());
  }

  /// Before its first step a parameter has nothing to restore, and what is saved takes no memory.
  HX_COLD void expose(detail::OptimizerState& state) {
    state.add(name + ".steps", &steps);
    const bool fresh = state.incoming(name + ".steps").value_or(steps) == 0;
    if (!fresh) {
      allocate();
      renew_master();
    }
    const auto zeros = [](void* to, Index /*first*/, Index count) {
      std::fill_n(static_cast<Moment*>(to), count, Moment{});
    };
    const auto widened = [value = parameter.value()](void* to, Index first, Index count) {
      const std::vector<T> values = detail::download<B>(value.data() + first, count);
      std::copy(values.begin(), values.end(), static_cast<Moment*>(to));
    };
    using detail::AnyTensor;
    if (has_master)
      state.add(name + ".master",
                fresh ? AnyTensor(dtype_of<Moment>, parameter.shape(), widened) : master_);
    for (std::size_t i = 0; i < moment_names_.size(); ++i) {
      state.add(name + '.' + moment_names_[i],
                fresh ? AnyTensor(dtype_of<Moment>, parameter.shape(), zeros) : moments_[i]);
    }
  }

 private:
  /// A new version may only mean a write to another slice of the same tensor. A load renews all,
  /// but for an adapter, whose master is older than the optimizer.
  void renew_master() {
    if constexpr (has_master) {
      const Tensor<B, T> value = parameter.value();
      const bool loaded = std::exchange(loads_, load_count(parameter)) != load_count(parameter);
      if (std::exchange(version_, value.version()) == value.version() && !loaded) return;
      const bool all = loaded && !is_adapter(parameter);
      for_each_element<B>(value.size(),
                          detail::RenewMaster{master_.mutable_data(), value.data(), all});
    }
  }

  std::vector<std::string> moment_names_;
  std::vector<Tensor<B, Moment>> moments_;
  Tensor<B, Moment> master_;
  std::uint64_t version_ = 0;
  Index loads_ = -1;
};

}  // namespace hyperexpert
