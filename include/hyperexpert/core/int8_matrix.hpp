#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "hyperexpert/core/kernels/launch.hpp"
#include "hyperexpert/core/kernels/weight_pointer.hpp"
#include "hyperexpert/core/math.hpp"
#include "hyperexpert/core/tensor.hpp"

namespace hyperexpert::detail {

/// A group's scale is its largest magnitude over 127, rounded up to bfloat16, and the values are
/// rounded against that very scale. A value that is not finite makes its group so.
template <class T>
struct RoundGroups {
  const T* in;
  std::int8_t* values;
  bfloat16* scales;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index group) const {
    const Index first = group * int8_group;
    const auto largest = static_cast<std::int32_t>(team.max(int8_group, [&](Index i) {
      // Its bits order as magnitudes do, and a float holds their upper 24 exactly.
      return static_cast<float>(
          (bit_cast<std::int32_t>(static_cast<float>(in[first + i])) & 0x7fffffff) >> 8);
    }));
    const float exact = bit_cast<float>(largest << 8) / 127;
    const auto bits = bit_cast<std::uint32_t>(exact);
    const auto scale = bit_cast<float>(bits >= 0x7f800000 ? bits : (bits + 0xffff) & 0xffff0000);
    const float factor = scale > 0x1p-126F ? 1 / scale : 0;
    team.for_each(int8_group, [&](Index i) {
      const float shifted = static_cast<float>(in[first + i]) * factor + integer_shift;
      values[first + i] = static_cast<std::int8_t>(bit_cast<std::uint32_t>(shifted));
    });
    team.once([&] { scales[group] = bfloat16(scale); });
  }
};

/// out[row] = the weights' row, for rows `stride` apart.
template <class T>
struct WidenInt8 {
  Int8Pointer weights;
  Index stride;
  Index width;
  T* out;

  HX_KERNEL void operator()(Index row, Index column) const {
    out[row * width + column] = static_cast<T>(weights[row * stride + column]);
  }
};

/// Frozen weights of scalar type T, held as groups of 32 int8 values with one scale: 8.5 bits each.
template <class B, class T>
class Int8Matrix {
 public:
  /// Puts the elements first … first + count − 1, as they were before rounding, on the host.
  using Reader = std::function<void(void* to, Index first, Index count)>;

  /// It reads a piece at a time, and keeps the reader for saving.
  HX_COLD Int8Matrix(const Shape& shape, Reader original)
      : shape_(shape),
        original_(std::move(original)),
        groups_(ceil_div(shape.size(), int8_group)),
        storage_(bytes()) {
    auto* values = static_cast<std::int8_t*>(storage_.data());
    auto* scales = reinterpret_cast<bfloat16*>(values + groups_ * int8_group);
    pointer_ = {values, scales};
    const Index piece = std::min<Index>(groups_ * int8_group, Index{1} << 18);
    std::vector<T> host(static_cast<std::size_t>(piece));
    auto own =
        B::is_host ? Tensor<B, T>::view({piece}, host) : Tensor<B, T>::uninitialized({piece});
    for (Index first = 0; first < shape.size(); first += piece) {
      const Index count = std::min(piece, shape.size() - first);
      original_(host.data(), first, count);
      std::fill(host.begin() + count, host.end(), T{});
      if (!B::is_host) own.assign(host);
      for_each_row<B>(ceil_div(count, int8_group), int8_group,
                      RoundGroups<T>{own.data(), values + first, scales + first / int8_group});
    }
  }

  const Shape& shape() const { return shape_; }
  const Int8Pointer& pointer() const { return pointer_; }
  const Reader& original() const { return original_; }
  std::size_t bytes() const { return static_cast<std::size_t>(groups_) * (int8_group + 2); }

  /// The values that products see.
  Tensor<B, T> widened() const {
    auto result = Tensor<B, T>::uninitialized(shape_);
    const Index width = shape_.width();
    for_each_cell<B>(shape_.rows(), width,
                     WidenInt8<T>{pointer_, width, width, result.mutable_data()});
    return result;
  }

 private:
  Shape shape_;
  Reader original_;
  Index groups_;
  Storage<B> storage_;
  Int8Pointer pointer_;
};

}  // namespace hyperexpert::detail
