#pragma once

// A tensor on its way into a file. It is read, converted and checked a piece at a time, as it is
// written.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/io/stored_tensor.hpp"

namespace hyperexpert::detail {

struct OutputTensor {
  StoredType type;
  Shape shape;
  std::function<void(void* to, Index first, Index count)> read;
};

inline OutputTensor as_output(const AnyTensor& tensor) {
  return {stored_type(tensor.dtype), tensor.shape, tensor.read};
}

/// A safetensors file's tensor, byte for byte.
inline OutputTensor passed_on(const StoredTensor& tensor) {
  if (tensor.type.kind == Stored::other)
    tensor.file->refuse(tensor.label, " has dtype ", tensor.type_name, ", which cannot be written");
  return {tensor.type, tensor.shape, [=](void* to, Index first, Index count) {
            const Index bytes = tensor.type.bytes;
            tensor.file->read(tensor.offset + first * bytes, count * bytes, to);
          }};
}

/// Floats, rounded to the nearest of another float type. One that is too large for it is infinite.
HX_COLD OutputTensor converted(const OutputTensor& tensor, Stored kind) {
  if (tensor.type.kind == kind || !tensor.type.is_float()) return tensor;
  return {stored_types[static_cast<std::size_t>(kind)], tensor.shape,
          [=](void* to, Index first, Index count) {
            const auto values = host_buffer(count * tensor.type.bytes);
            tensor.read(values.get(), first, count);
            std::vector<double> wide(static_cast<std::size_t>(count));
            convert_stored(DType::fp64, wide.data(), tensor.type.kind, values.get(), count);
            const auto narrow = [&]<class To>(To* place, const auto& round) {
              std::transform(wide.begin(), wide.end(), place, round);
            };
            if (kind == Stored::f16) narrow(static_cast<Half*>(to), Half::nearest);
            if (kind == Stored::f64) narrow(static_cast<double*>(to), std::identity{});
            if (kind == Stored::f32)
              narrow(static_cast<float*>(to), [](double x) { return static_cast<float>(x); });
            if (kind == Stored::bf16)
              narrow(static_cast<bfloat16*>(to), [](double x) { return static_cast<bfloat16>(x); });
          }};
}

/// The largest magnitude's bits, which order as magnitudes do, with NaN above infinity.
template <class Bits>
Bits largest_magnitude(const void* values, Index count) {
  constexpr auto magnitude = static_cast<Bits>(static_cast<Bits>(~Bits{0}) >> 1);
  Bits largest = 0;
  for (Index i = 0; i < count; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, static_cast<const char*>(values) + i * Index{sizeof bits}, sizeof bits);
    largest = std::max(largest, static_cast<Bits>(bits & magnitude));
  }
  return largest;
}

enum class Refused : std::uint8_t { nan, nan_or_infinity };

/// The same tensor, but reading such a value from it throws the message.
HX_COLD OutputTensor refusing(Refused refused, const OutputTensor& tensor, std::string message) {
  if (!tensor.type.is_float()) return tensor;
  return {tensor.type, tensor.shape,
          [=, message = std::move(message)](void* to, Index first, Index count) {
            tensor.read(to, first, count);
            const Stored kind = tensor.type.kind;
            const std::uint64_t infinity = kind == Stored::f64   ? 0x7ff0'0000'0000'0000
                                           : kind == Stored::f32 ? 0x7f80'0000
                                           : kind == Stored::f16 ? 0x7c00
                                                                 : 0x7f80;
            const std::uint64_t largest =
                kind == Stored::f64   ? largest_magnitude<std::uint64_t>(to, count)
                : kind == Stored::f32 ? largest_magnitude<std::uint32_t>(to, count)
                                      : largest_magnitude<std::uint16_t>(to, count);
            require(refused == Refused::nan ? largest <= infinity : largest < infinity, message);
          }};
}

inline void append_elements(AtomicFile& file, const OutputTensor& tensor) {
  const Index size = tensor.shape.size();
  const auto values = host_buffer(std::min(size, piece_elements) * tensor.type.bytes);
  for (Index first = 0; first < size; first += piece_elements) {
    const Index count = std::min(piece_elements, size - first);
    tensor.read(values.get(), first, count);
    file.append({values.get(), static_cast<std::size_t>(count * tensor.type.bytes)});
  }
}

}  // namespace hyperexpert::detail
