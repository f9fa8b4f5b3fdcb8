#pragma once

// Finds the first value of a cache that is not finite, for an error that says where it is.

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "hyperexpert/data/shard.hpp"

namespace hyperexpert::detail {

/// By its bits, which also holds under -ffast-math.
HX_KERNEL bool is_finite(float value) {
  return (bit_cast<std::uint32_t>(value) & 0x7f800000U) != 0x7f800000U;
}

struct CountNonFinite {
  const float* values;
  Index width;
  float* counts;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const float* own = values + row * width;
    const float sum = team.sum(width, [&](Index i) { return select(is_finite(own[i]), 0.F, 1.F); });
    team.once([&] { counts[row] = sum; });
  }
};

/// For values on the host, which start at row `first` of a cache's x or y.
inline void require_finite_rows(const std::string& source, const char* side, Index first,
                                const float* values, Index count, Index width) {
  float bad = 0;
  for_each_row<EigenCpu>(1, count * width, CountNonFinite{values, count * width, &bad});
  if (bad == 0) return;
  const Index at = std::find_if_not(values, values + count * width, is_finite) - values;
  fail(source, ": ", side, " is not finite at row ", first + at / width, ", column ", at % width,
       ", where it is ", values[at], ". Capture it again, in bf16 or fp32 if fp16 overflowed");
}

template <class B>
void require_finite_side(const char* side, const Tensor<B, float>& values) {
  const Index rows = values.shape().rows();
  const Index width = values.shape().width();
  auto counts = Tensor<B, float>::uninitialized({rows});
  for_each_row<B>(rows, width, CountNonFinite{values.data(), width, counts.mutable_data()});
  const std::vector<float> bad = counts.to_vector();
  const Index row =
      std::find_if(bad.begin(), bad.end(), [](float count) { return count > 0; }) - bad.begin();
  if (row == rows) return;
  const std::vector<float> own = download<B>(values.data() + row * width, width);
  require_finite_rows(cache_in_memory, side, row, own.data(), 1, width);
}

}  // namespace hyperexpert::detail
