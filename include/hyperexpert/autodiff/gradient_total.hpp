#pragma once

#include <cstdint>
#include <utility>

#include "hyperexpert/autodiff/variable.hpp"
#include "hyperexpert/core/factories.hpp"

namespace hyperexpert::detail {

struct AddToTotal {
  float* total;
  bfloat16* gradient;

  HX_KERNEL void operator()(Index i) const {
    total[i] += gradient[i];
    gradient[i] = bfloat16(total[i]);
  }
};

/// Sums a bfloat16 gradient over backward passes in fp32. Adding to it in place would lose each
/// term that is below a 256th of the sum. Only a second pass without zero_grad() allocates it.
template <class B>
class GradientTotal {
 public:
  GradientTotal(Tensor<B, bfloat16>& gradient, GradientSlot& slot)
      : gradient_(gradient), slot_(slot) {}

  /// Before a pass: sets aside what the gradient holds, so that the pass overwrites it.
  HX_OUTLINE void set_aside() {
    if (!slot_.written) {
      if (!aside_) forget();
      return;
    }
    if (total_.size() == 0) total_ = Tensor<B, float>::uninitialized(gradient_.shape());
    if (!current_ || version_ != gradient_.version())
      convert<B>(total_.mutable_data(), gradient_.data(), gradient_.size());
    slot_.written = false;
    aside_ = true;
  }

  /// After it: the gradient is the total, rounded.
  HX_OUTLINE void add_back() {
    if (!std::exchange(aside_, false)) return;
    if (std::exchange(slot_.written, true)) {
      for_each_element<B>(gradient_.size(),
                          AddToTotal{total_.mutable_data(), gradient_.mutable_data()});
    }
    current_ = true;
    version_ = gradient_.version();
  }

  /// The gradient was dropped, or written in a way that its version does not show.
  void forget() { current_ = aside_ = false; }

 private:
  Tensor<B, bfloat16>& gradient_;
  GradientSlot& slot_;
  Tensor<B, float> total_;
  std::uint64_t version_ = 0;  // of the gradient, when it was last the total
  bool current_ = false;
  bool aside_ = false;
};

/// Other types are exact enough to add in place.
struct NoGradientTotal {
  NoGradientTotal(const auto& /*gradient*/, const GradientSlot& /*slot*/) {}
  void forget() {}
};

}  // namespace hyperexpert::detail
