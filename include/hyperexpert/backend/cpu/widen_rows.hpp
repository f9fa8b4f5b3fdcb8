#pragma once

#include "hyperexpert/backend/cpu/isa.hpp"
#include "hyperexpert/backend/cpu/team.hpp"
#include "hyperexpert/core/kernels/weight_pointer.hpp"

namespace hyperexpert::detail::cpu {

/// Copies [rows, columns] of any stored type into rows `width` apart, which end in zeros.
template <class T>
HX_OUTLINE void widen_rows(WeightPointer<T> data, Index stride, Index rows, Index columns,
                           Wide<T>* out, Index width) {
  vectorised([=] {
    for (Index row = 0; row < rows; ++row) {
      const WeightPointer<T> from = data + row * stride;
      Wide<T>* to = out + row * width;
      for (Index i = columns; i < width; ++i) to[i] = 0;
      if (const T* plain = from.data) {
        Team::for_each(columns, [=](Index i) { to[i] = widen(plain[i]); });
        continue;
      }
      const std::int8_t* values = from.int8.bytes();
      const bfloat16* scales = from.int8.scale(0);
      prefetch_run(values, 8 * stride, columns);
      Index i = 0;
      const auto widen_next = [&](Index count) {
        const float scale = *scales++;
        Team::for_each(count,
                       [=](Index j) { to[i + j] = static_cast<float>(values[i + j]) * scale; });
        i += count;
      };
      if (from.int8.lead() > 0) widen_next(smaller(from.int8.lead(), columns));
      while (i + int8_group <= columns) widen_next(int8_group);
      if (i < columns) widen_next(columns - i);
    }
  });
}

}  // namespace hyperexpert::detail::cpu
