#pragma once

#include <algorithm>
#include <numeric>

#include "hyperexpert/backend/cpu/eigen_cpu.hpp"
#include "hyperexpert/core/kernels/primitives.hpp"

namespace hyperexpert {

/// A counting sort: each key's run is filled from its end, which leaves its start behind.
template <>
struct Kernel<detail::SortByKey, EigenCpu> {
  static void run(const detail::SortByKey& op) {
    const auto kept = [&](Index i) { return op.keys[i] >= 0 && op.keys[i] < op.key_count; };
    std::fill_n(op.starts, op.key_count + 1, 0);
    for (Index i = 0; i < op.size; ++i) {
      if (kept(i)) ++op.starts[op.keys[i]];
    }
    std::partial_sum(op.starts, op.starts + op.key_count + 1, op.starts);
    for (Index i = op.size - 1; i >= 0; --i) {
      if (kept(i)) op.order[--op.starts[op.keys[i]]] = i;
    }
  }
};

}  // namespace hyperexpert
