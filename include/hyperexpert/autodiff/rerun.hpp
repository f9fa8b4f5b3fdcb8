#pragma once

#include <cstddef>
#include <span>

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert::detail {

/// One run of a recomputed layer. It records on the tape itself, so that its gradients are added
/// in the usual order, and at its end the tape forgets its nodes and variables.
template <class B>
class Rerun {
 public:
  /// How the tape was before the first run.
  struct Start {
    std::size_t journal;
    bool training;
    bool trains_parameters;
  };

  static bool records(const Recorder<B>& tape) { return tape.recording_; }
  static Start start(const Recorder<B>& tape) {
    return {tape.journal_.place(), tape.training_, tape.trains_parameters_};
  }

  /// The first run or, given its start, the second.
  explicit Rerun(Recorder<B>& tape, const Start* first = nullptr)
      : tape_(tape),
        scratch_(tape),
        before_(start(tape)),
        mode_(tape.journal_.mode),
        nodes_(tape.nodes_),
        size_(tape.size_),
        pins_(tape.pins_.size()),
        totals_(tape.totals_.size()),
        grows_(tape.grows_),
        second_(first != nullptr) {
    tape.nodes_ = tape.grown_nodes_;  // so that a Tape's capacity need not cover the layer
    tape.grows_ = true;
    if (first != nullptr) {
      restore(*first);
      tape.journal_.mode = Journal::Mode::reading;
    } else if (mode_ == Journal::Mode::off) {
      tape.journal_.mode = Journal::Mode::writing;
    }
  }
  Rerun(const Rerun&) = delete;
  Rerun& operator=(const Rerun&) = delete;

  /// The first run's pins stay: they tell `backward` if a weight has changed since.
  ~Rerun() {
    tape_.size_ = size_;
    tape_.grows_ = grows_;
    if (!grows_) tape_.nodes_ = nodes_;
    tape_.journal_.mode = mode_;
    if (!second_) return;
    restore(before_);
    while (tape_.pins_.size() > pins_) tape_.pins_.pop_back();
    while (tape_.totals_.size() > totals_) tape_.totals_.pop_back();
  }

  /// Runs the rules that this run has recorded.
  void backward() const {
    tape_.require_no_obstacle();
    tape_.run_rules(size_);
  }

  /// Moves a result out of this run's memory. Once the run has ended, `settle` it.
  template <class T>
  void rescue(Variable<B, T>& result) const {
    const std::size_t bytes = bytes_of<T>(result.size());
    void* place = tape_.rescued_.allocate(bytes);
    B::copy(place, result.data(), bytes);
    result.data_ = static_cast<T*>(place);
  }

  /// Makes a variable of the tape from a rescued result. Rescue no other until all are settled.
  template <class T>
  static void settle(Recorder<B>& tape, Variable<B, T>& result) {
    const auto kept = output<T>(tape, result.shape(), result);
    B::copy(kept.mutable_data(), result.data(), bytes_of<T>(result.size()));
    tape.rescued_.rewind();
    result = kept;
  }

  /// Null if none has reached it.
  template <class T>
  static const T* gradient_of(const Variable<B, T>& result) {
    return result.has_grad() ? static_cast<const T*>(result.slot_->data) : nullptr;
  }

 private:
  void restore(const Start& to) const {
    tape_.journal_.cursor = to.journal;
    tape_.training_ = to.training;
    tape_.trains_parameters_ = to.trains_parameters;
  }

  Recorder<B>& tape_;
  Scope<B> scratch_;
  Start before_;
  Journal::Mode mode_;
  std::span<Node> nodes_;
  std::size_t size_;
  std::size_t pins_;
  std::size_t totals_;
  bool grows_;
  bool second_;
};

}  // namespace hyperexpert::detail
