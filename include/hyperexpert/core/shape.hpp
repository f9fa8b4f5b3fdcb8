#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <ostream>
#include <span>

#include "hyperexpert/core/error.hpp"
#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert {

/// The sizes of a row-major tensor. The default has rank 0, and one element.
class Shape {
 public:
  static constexpr int max_rank = 8;
  /// Far above any memory, and far enough below 2⁶³ that a count of bytes cannot overflow.
  static constexpr Index max_size = Index{1} << 56;

  Shape() = default;
  Shape(std::initializer_list<Index> sizes) : Shape(std::span(sizes.begin(), sizes.size())) {}
  HX_OUTLINE explicit Shape(std::span<const Index> sizes) {
    require(sizes.size() <= max_rank, "a shape has ", sizes.size(), " dimensions; the limit is ",
            max_rank);
    for (const Index size : sizes) sizes_[static_cast<std::size_t>(rank_++)] = size;
    Index product = 1;
    for (const Index size : sizes) {
      require(size >= 0, "the shape ", *this, " has a negative size");
      require(
          !__builtin_mul_overflow(product, size > 0 ? size : 1, &product) && product <= max_size,
          "the shape ", *this, " has more than 2^56 elements");
    }
  }

  int rank() const { return rank_; }
  const Index* begin() const { return sizes_.data(); }
  const Index* end() const { return begin() + rank_; }

  /// A negative axis counts from the end.
  HX_OUTLINE Index operator[](int axis) const {
    require(-rank_ <= axis && axis < rank_, "the shape ", *this, " has no axis ", axis);
    return begin()[axis < 0 ? axis + rank_ : axis];
  }

  /// The number of elements.
  Index size() const { return rows() * width(); }

  /// The last size: layers see [..., width] as a matrix [rows, width].
  Index width() const { return rank_ == 0 ? 1 : end()[-1]; }

  /// The product of all sizes but the last.
  HX_OUTLINE Index rows() const {
    Index product = 1;
    for (int axis = 0; axis + 1 < rank_; ++axis) product *= begin()[axis];
    return product;
  }

  /// This shape with another size on one axis.
  HX_OUTLINE Shape with(int axis, Index size) const {
    static_cast<void>((*this)[axis]);
    auto sizes = sizes_;
    sizes[static_cast<std::size_t>(axis < 0 ? axis + rank_ : axis)] = size;
    return Shape(std::span(sizes.data(), static_cast<std::size_t>(rank_)));
  }

  /// This shape with one more axis at the end.
  Shape appended(Index size) const {
    std::array<Index, max_rank + 1> sizes{};
    std::size_t rank = 0;
    for (const Index kept : *this) sizes[rank++] = kept;
    sizes[rank++] = size;
    return Shape(std::span(sizes.data(), rank));
  }

  bool operator==(const Shape&) const = default;

  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    out << '[';
    for (int axis = 0; axis < shape.rank_; ++axis)
      out << (axis > 0 ? ", " : "") << shape.begin()[axis];
    return out << ']';
  }

 private:
  std::array<Index, max_rank> sizes_{};
  int rank_ = 0;
};

namespace detail {

inline void require_width(const char* op, const Shape& shape, Index width) {
  require(shape.rank() > 0 && shape.width() == width, op, ": the input has shape ", shape,
          ", but its last dimension must be ", width);
}

/// The axis counted from 0, where a negative one counts from the end.
inline int checked_axis(const char* op, const Shape& shape, int axis) {
  require(-shape.rank() <= axis && axis < shape.rank(), op, ": the shape ", shape, " has no axis ",
          axis);
  return axis < 0 ? axis + shape.rank() : axis;
}

/// The product of the sizes of the axes from `first` up to, but without, `end`.
inline Index size_between(const Shape& shape, int first, int end) {
  Index product = 1;
  for (int axis = first; axis < end; ++axis) product *= shape[axis];
  return product;
}

/// Returns the size, so that a constructor can check it before it allocates.
HX_COLD Index require_positive(const char* layer, const char* option, Index size) {
  require(size > 0, layer, ": ", option, " must be at least 1, but is ", size);
  return size;
}

}  // namespace detail
}  // namespace hyperexpert
