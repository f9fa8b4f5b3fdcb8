#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "hyperexpert/core/shape.hpp"
#include "hyperexpert/core/storage.hpp"

namespace hyperexpert {
namespace detail {

template <class T>
constexpr std::size_t bytes_of(Index count) {
  return static_cast<std::size_t>(count) * sizeof(T);
}

template <Backend B, class T>
std::vector<T> download(const T* data, Index count) {
  std::vector<T> values(static_cast<std::size_t>(count));
  B::download(values.data(), data, bytes_of<T>(count));
  return values;
}

template <Backend B, class T>
Wide<T> download_item(const T* data, const Shape& shape) {
  require(shape.size() == 1, "item: the shape ", shape, " does not have exactly one element");
  T value{};
  B::download(&value, data, sizeof(T));
  return widen(value);
}

}  // namespace detail

/// A handle to a contiguous row-major array on back end B. Copies share the elements.
template <class B, class T>
class Tensor {
  static_assert(Backend<B>, "the first template argument must be a back end, such as hx::EigenCpu");
  static_assert(
      Element<T>,
      "the scalar type must be float, double, hx::bfloat16, std::int32_t or std::int64_t");

 public:
  using BackendType = B;
  using Scalar = T;

  /// No elements: the shape is [0].
  Tensor() = default;

  /// Zeros.
  explicit Tensor(const Shape& shape) : Tensor(uninitialized(shape)) { B::zero(data_, bytes()); }

  /// A copy of values on the host.
  Tensor(const Shape& shape, std::span<const T> values) : Tensor(uninitialized(shape)) {
    assign(values);
  }
  Tensor(const Shape& shape, std::initializer_list<T> values)
      : Tensor(shape, std::span(values.begin(), values.size())) {}

  HX_OUTLINE static Tensor uninitialized(const Shape& shape) {
    return Tensor(std::make_shared<detail::Storage<B>>(detail::bytes_of<T>(shape.size())), shape);
  }

  /// Borrows the caller's memory on this back end, which must outlive every handle.
  static Tensor view(const Shape& shape, std::span<T> values) {
    require_count("Tensor::view", shape, std::ssize(values));
    return Tensor(std::make_shared<detail::Storage<B>>(static_cast<void*>(values.data())), shape);
  }

  const Shape& shape() const { return shape_; }
  Index size() const { return shape_.size(); }
  std::size_t bytes() const { return detail::bytes_of<T>(size()); }

  /// A pointer on the back end.
  const T* data() const { return data_; }

  /// Counts as a write: ask again for each new one.
  T* mutable_data() {
    if (storage_) storage_->touch();
    return data_;
  }

  std::span<const T> span() const
    requires(B::is_host)
  {
    return {data(), static_cast<std::size_t>(size())};
  }

  std::span<T> mutable_span()
    requires(B::is_host)
  {
    return {mutable_data(), static_cast<std::size_t>(size())};
  }

  /// Grows with every write, through any handle.
  std::uint64_t version() const { return storage_ ? storage_->version() : 0; }

  /// Overwrites the elements with values on the host.
  void assign(std::span<const T> values) {
    require_count("Tensor", shape_, std::ssize(values));
    B::upload(mutable_data(), values.data(), bytes());
  }

  /// Overwrites the elements with another tensor's.
  void assign(const Tensor& source) {
    require(source.shape_ == shape_, "assign: the shape is ", shape_, ", but the source's is ",
            source.shape_);
    B::copy(mutable_data(), source.data(), bytes());
  }

  std::vector<T> to_vector() const { return detail::download<B>(data(), size()); }

  /// The only element.
  Wide<T> item() const { return detail::download_item<B>(data(), shape_); }

  Tensor clone() const {
    Tensor copy = uninitialized(shape_);
    copy.assign(*this);
    return copy;
  }

  /// The same elements in another shape.
  Tensor reshape(const Shape& shape) const {
    require_count("reshape", shape, size());
    Tensor result = *this;
    result.shape_ = shape;
    return result;
  }

  /// The entries begin … end − 1 of the first axis, sharing the elements.
  Tensor slice(Index begin, Index end) const {
    require(0 <= begin && begin <= end && end <= shape_[0], "slice: the range [", begin, ", ", end,
            ") is outside the shape ", shape_);
    Tensor result = *this;
    result.shape_ = shape_.with(0, end - begin);
    result.data_ += shape_.with(0, begin).size();
    return result;
  }

 private:
  template <class>
  friend class Recorder;

  Tensor(std::shared_ptr<detail::Storage<B>> storage, const Shape& shape)
      : storage_(std::move(storage)), data_(static_cast<T*>(storage_->data())), shape_(shape) {}

  static void require_count(const char* op, const Shape& shape, Index count) {
    require(count == shape.size(), op, ": the shape ", shape, " has ", shape.size(),
            " elements, but there are ", count, " values");
  }

  std::shared_ptr<detail::Storage<B>> storage_;
  T* data_ = nullptr;
  Shape shape_{0};
};

}  // namespace hyperexpert
