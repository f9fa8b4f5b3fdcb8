#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <span>
#include <type_traits>
#include <vector>

#include "hyperexpert/autodiff/arena.hpp"
#include "hyperexpert/autodiff/journal.hpp"
#include "hyperexpert/autodiff/parameter.hpp"
#include "hyperexpert/core/factories.hpp"

namespace hyperexpert {
namespace detail {

/// One op's backward rule: a function, and what it captured.
struct Node {
  void (*rule)(const void* captures, const void* output_gradient) = nullptr;
  const void* captures = nullptr;
  GradientSlot* output = nullptr;
};

template <class T>
struct Seed {
  Sink<T> gradient;
  HX_KERNEL void operator()(Index i) const { gradient.put(i, 1); }
};

}  // namespace detail

/// What ops and layers are written against: a Tape without its capacity, so that nothing is
/// compiled twice. One made by itself records nothing, and serves inference.
template <class B>
class Recorder {
  static_assert(Backend<B>, "the first template argument must be a back end, such as hx::EigenCpu");

  using Values = detail::Arena<detail::Storage<B>, detail::smallest_arena_block>;
  using Records = detail::Arena<detail::HostBlock, std::size_t{64} << 10>;

 public:
  Recorder() = default;
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  HX_COLD ~Recorder() = default;

  /// Whether dropout is on. A tape starts in training.
  bool training() const { return training_; }
  void set_training(bool training) { training_ = training; }

  /// With this off, every parameter counts as frozen here, and only watched inputs get gradients.
  bool trains_parameters() const { return recording_ && trains_parameters_; }
  void set_trains_parameters(bool trains) { trains_parameters_ = trains; }

  /// The nodes in use.
  std::size_t size() const { return size_; }

  /// Forgets all nodes and variables, and keeps the memory for the next step.
  void clear() {
    size_ = 0;
    obstacle_ = nullptr;
    pins_.clear();
    totals_.clear();
    journal_.entries.clear();
    values_.rewind();
    records_.rewind();
    epoch_.advance();
  }

  /// Adds the loss's gradient to every parameter and watched input that the loss depends on.
  template <class T>
  void backward(const Variable<B, T>& loss) {
    require(use(loss).size() == 1, "backward: the loss has shape ", loss.shape(),
            ", but must have one element");
    require_no_obstacle();
    require(loss.needs_grad(), "backward: the loss depends on nothing that needs a gradient");
    for (const Pin& pin : pins_) {
      require(pin.storage == nullptr || pin.storage->version() == pin.version,
              "backward: a tensor of shape ", pin.shape,
              " has changed since the tape read it; after an optimizer step or a load, clear the "
              "tape and run the forward again");
    }
    for (const detail::Node& node : nodes_.first(size_)) node.output->written = false;
    for (auto* total : totals_) total->set_aside();
    for_each_element<B>(1, detail::Seed<T>{loss.grad_sink()});
    run_rules(0);
    for (auto* total : totals_) total->add_back();
  }

  /// An input whose gradient is wanted: read it with grad(), after backward().
  template <class T>
  Variable<B, T> watch(const Tensor<B, T>& input) {
    Variable<B, T> variable = use(input);
    if (recording_) variable.slot_ = new_slot<T>(input.size());
    return variable;
  }

  // The rest is for those who write ops.

  /// The operand as a variable. Outside memory is kept alive until the tape is cleared or, in an
  /// untaped call, until the enclosing Scope ends.
  template <Operand X>
  Variable<B, ScalarOf<X>> use(const X& operand) {
    static_assert(std::same_as<typename X::BackendType, B>,
                  "mixed back ends: move the tensor over with hx::copy_to<Backend>(tensor)");
    return adopt(operand);
  }

  /// An op's result, to be filled.
  template <class T>
  HX_OUTLINE Variable<B, T> new_variable(const Shape& shape, bool needs_grad) {
    Variable<B, T> variable = wrap(allocate<T>(shape.size()), shape);
    if (needs_grad) variable.slot_ = new_slot<T>(shape.size());
    return variable;
  }

  /// Memory on the back end, until the tape is cleared or the enclosing Scope ends.
  template <class T>
  T* allocate(Index count) {
    return static_cast<T*>(values_.allocate(detail::bytes_of<T>(count)));
  }

  /// The same on the host, with the values initialised.
  template <class T>
  std::span<T> allocate_on_host(Index count) {
    static_assert(std::is_trivially_destructible_v<T>);
    auto* first = static_cast<T*>(records_.allocate(detail::bytes_of<T>(count)));
    std::uninitialized_value_construct_n(first, count);
    return {first, static_cast<std::size_t>(count)};
  }

  /// Registers rule(const T* output_gradient), which runs inside a Scope. An output that needs no
  /// gradient takes no node.
  template <class T, class Rule>
  void record(const char* op, const Variable<B, T>& output, const Rule& rule) {
    static_assert(std::is_trivially_destructible_v<Rule>,
                  "a backward rule cannot own memory: capture the variables from tape.use(), not "
                  "tensors, parameters or containers");
    if (!output.needs_grad()) return;
    require_room(op, 1);
    if (size_ >= nodes_.size()) grow();
    const auto call = [](const void* captures, const void* gradient) {
      (*static_cast<const Rule*>(captures))(static_cast<const T*>(gradient));
    };
    nodes_[size_++] = {call, new (records_.allocate(sizeof(Rule))) Rule(rule), output.slot_};
  }

  /// Whether this forward is inside `recompute`, and whether it is the second run there, which must
  /// change nothing in the layer.
  bool recomputing() const { return journal_.mode != detail::Journal::Mode::off; }
  bool replaying() const { return journal_.mode == detail::Journal::Mode::reading; }

  /// For what a forward draws, or reads of a state that changes: a second run has these host values
  /// overwritten with those of the first.
  template <class T>
  void same_on_replay(std::span<T> values) const {
    static_assert(std::is_trivially_copyable_v<T>);
    journal_.pass(std::as_writable_bytes(values));
  }

  /// For a forward that has read a cache: its values are right, but its gradients would not be.
  void refuse_backward(const char* cause) { obstacle_ = cause; }

  HX_OUTLINE void require_room(const char* op, std::size_t nodes) const {
    require(!recording_ || grows_ || size_ + nodes <= nodes_.size(), op,
            ": the tape is too small: it holds ", nodes_.size(), " nodes, ", size_,
            " are in use, and this needs ", nodes,
            "; raise its capacity, use a GrowingTape, or call tape.clear() between steps");
  }

  /// Gives back, at its end, what was allocated during its life. Record nothing inside one.
  class Scope {
   public:
    explicit Scope(Recorder& recorder)
        : recorder_(recorder),
          values_(recorder.values_.mark()),
          records_(recorder.records_.mark()),
          pins_(recorder.pins_.size()) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    HX_OUTLINE ~Scope() {
      while (!recorder_.recording_ && recorder_.pins_.size() > pins_) recorder_.pins_.pop_back();
      recorder_.values_.rewind(values_);
      recorder_.records_.rewind(records_);
    }

   private:
    Recorder& recorder_;
    typename Values::Mark values_;
    typename Records::Mark records_;
    std::size_t pins_;
  };

 protected:
  explicit Recorder(std::span<detail::Node> nodes, bool grows = false)
      : nodes_(nodes), grows_(grows), recording_(true), training_(true) {}

 private:
  friend class detail::Rerun<B>;

  struct Pin {
    std::shared_ptr<const void> owner;
    const detail::Storage<B>* storage;  // null if it cannot change
    std::uint64_t version;
    Shape shape;
  };

  void require_no_obstacle() const {
    require(obstacle_ == nullptr, "backward: ", obstacle_, ", and no gradient flows through a ",
            "cache; train on whole sequences, and keep caches for decoding");
  }

  /// From the last node back to node `first`.
  void run_rules(std::size_t first) {
    for (std::size_t i = size_; i-- > first;) {
      const Scope scratch(*this);
      const detail::Node node = nodes_[i];
      if (node.output->written) node.rule(node.captures, node.output->data);
    }
  }

  template <class T>
  Variable<B, T> wrap(T* data, const Shape& shape) const {
    Variable<B, T> variable;
    variable.data_ = data;
    variable.shape_ = shape;
    variable.counter_ = epoch_.counter();
    variable.epoch_ = variable.counter_->load(std::memory_order_relaxed);
    return variable;
  }

  template <class T, class Owner>
  Variable<B, T> pinned(const Tensor<B, T>& tensor, const Owner& owner) {
    if (tensor.storage_) {
      pins_.push_back({owner, tensor.storage_.get(), tensor.version(), tensor.shape()});
    }
    return wrap(tensor.data_, tensor.shape());
  }

  template <class T>
  HX_OUTLINE Variable<B, T> adopt(const Tensor<B, T>& tensor) {
    return pinned(tensor, tensor.storage_);
  }

  template <class T>
  HX_OUTLINE Variable<B, T> adopt(const Parameter<B, T>& parameter) {
    auto& state = *parameter.state_;
    if (state.int8) {
      pins_.push_back({parameter.state_, nullptr, 0, state.shape});
      Variable<B, T> variable = wrap<T>(nullptr, state.shape);
      variable.int8_ = &state.int8->pointer();
      return variable;
    }
    Variable<B, T> variable = pinned(state.value, parameter.state_);
    if (!trains_parameters() || parameter.frozen()) return variable;
    variable.slot_ = parameter.slot();
    if constexpr (std::same_as<T, bfloat16>) {
      if (variable.size() > 0) totals_.push_back(&state.total);
    }
    return variable;
  }

  template <class T>
  HX_OUTLINE Variable<B, T> adopt(const Variable<B, T>& variable) const {
    variable.require_alive();
    require(variable.counter_ == epoch_.counter(), "a variable of shape ", variable.shape(),
            " belongs to another tape; pass its to_tensor()");
    return variable;
  }

  template <class T>
  detail::GradientSlot* new_slot(Index size) {
    detail::GradientSlot* slot = allocate_on_host<detail::GradientSlot>(1).data();
    slot->data = allocate<T>(size);
    return slot;
  }

  HX_COLD void grow() {
    grown_nodes_.resize(2 * size_ + 64);
    nodes_ = grown_nodes_;
  }

  std::span<detail::Node> nodes_;  // a Tape's array, or `grown_nodes_`
  std::vector<detail::Node> grown_nodes_;
  std::size_t size_ = 0;
  bool grows_ = false;
  bool recording_ = false;
  bool training_ = false;
  bool trains_parameters_ = true;
  const char* obstacle_ = nullptr;
  Values values_;
  Values rescued_;  // a recomputed layer's results, while the memory under them is given back
  Records records_;
  mutable detail::Journal journal_;
  std::vector<Pin> pins_;
  std::vector<detail::GradientTotal<B>*> totals_;  // of pinned parameters
  detail::Epoch epoch_;
};

/// An op's result, to be filled. It needs a gradient if any of the inputs does.
template <class T, class B, class... Inputs>
Variable<B, T> output(Recorder<B>& tape, const Shape& shape, const Inputs&... inputs) {
  return tape.template new_variable<T>(shape, (inputs.needs_grad() || ...));
}

/// Memory for what a backward rule needs, or for scratch.
template <class T, class B>
T* workspace(Recorder<B>& tape, Index count) {
  return tape.template allocate<T>(count);
}

template <class T, class B>
std::span<T> host_workspace(Recorder<B>& tape, Index count) {
  return tape.template allocate_on_host<T>(count);
}

namespace detail {

template <class B>
using Scope = typename Recorder<B>::Scope;

/// Untaped calls run over this, inside a Scope, so that they share nothing between threads.
template <class B>
Recorder<B>& inference_recorder() {
  thread_local Recorder<B> recorder;
  return recorder;
}

template <class First, class... Rest>
constexpr bool check_same_scalar() {
  static_assert((std::same_as<First, Rest> && ...),
                "mixed scalar types: convert the tensor with hx::cast<Scalar>(tensor)");
  return true;
}

}  // namespace detail
}  // namespace hyperexpert
