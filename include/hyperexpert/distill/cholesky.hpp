#pragma once

// Solves normal equations by blocks, so that nearly all the work is in the library's products.

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "hyperexpert/backend/cpu.hpp"

namespace hyperexpert::detail {

/// L⁻¹ as [size, size], for the lower triangular L with L Lᵀ = the block. None if a pivot is below
/// `least_pivot`.
inline std::optional<std::vector<float>> inverse_factor(const float* block, Index stride,
                                                        Index size, double least_pivot) {
  std::vector<double> storage(static_cast<std::size_t>(2 * size * size));
  double* factor = storage.data();
  double* inverse = factor + size * size;
  for (Index i = 0; i < size; ++i) {
    double* row = factor + i * size;
    for (Index j = 0; j <= i; ++j) {
      double rest = block[j * stride + i];
      for (Index k = 0; k < j; ++k) rest -= row[k] * factor[j * size + k];
      if (j == i && !(rest >= least_pivot)) return std::nullopt;
      row[j] = j == i ? std::sqrt(rest) : rest / factor[j * size + j];
    }
    for (Index j = 0; j <= i; ++j) {
      double rest = j == i ? 1 : 0;
      for (Index k = j; k < i; ++k) rest -= row[k] * inverse[k * size + j];
      inverse[i * size + j] = rest / row[i];
    }
  }
  return std::vector<float>(inverse, inverse + size * size);
}

/// For the n rows [G | R] with G symmetric, overwrites R with G⁻¹ R and destroys G. False if G is
/// not positive definite by `least_pivot`.
inline bool solve_by_cholesky(float* system, Index n, Index width, double least_pivot) {
  constexpr Index block = 64;
  const auto multiply = multiply_matrices<EigenCpu, float, float>;
  std::vector<std::vector<float>> inverses;
  std::vector<float> scratch(static_cast<std::size_t>(block * width));
  float* panel = scratch.data();

  // With G = Uᵀ U, each block of rows becomes [−U | U⁻ᵀ R].
  for (Index top = 0; top < n; top += block) {
    const Index size = std::min(block, n - top);
    const Index next = top + size;
    float* rows = system + top * width;
    auto inverse = inverse_factor(rows + top, width, size, least_pivot);
    if (!inverse) return false;
    inverses.push_back(std::move(*inverse));
    multiply({size, width - next, size, matrix(inverses.back().data(), size),
              matrix(rows + next, width), panel + next, width});
    for (Index i = 0; i < size * width; i += width) {
      for (Index j = next; j < width; ++j) rows[i + j] = j < n ? -panel[i + j] : panel[i + j];
    }
    if (next == n) break;
    float* rest = system + next * width + next;
    multiply({n - next, width - next, size, transposed(rows + next, width),
              matrix(panel + next, width), rest, width, rest});
  }

  for (Index top = (n - 1) / block * block; top >= 0; top -= block) {
    const Index size = std::min(block, n - top);
    const Index next = top + size;
    float* rows = system + top * width;
    std::copy_n(rows, size * width, panel);
    if (next < n) {
      multiply({size, width - n, n - next, matrix(rows + next, width),
                matrix(system + next * width + n, width), panel + n, width, panel + n});
    }
    multiply({size, width - n, size, transposed(inverses.back().data(), size),
              matrix(panel + n, width), rows + n, width});
    inverses.pop_back();
  }
  return true;
}

}  // namespace hyperexpert::detail
