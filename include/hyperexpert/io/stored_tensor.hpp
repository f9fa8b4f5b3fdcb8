#pragma once

// A tensor in a file, whatever the format around it. Data moves in pieces, so that no read or write
// needs a second copy of a tensor.

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "hyperexpert/core/any_tensor.hpp"
#include "hyperexpert/io/atomic_file.hpp"
#include "hyperexpert/io/stored_type.hpp"

namespace hyperexpert::detail {

inline constexpr Index piece_elements = Index{1} << 20;

/// Uninitialised host memory, aligned for every element type.
inline std::unique_ptr<char[]> host_buffer(Index bytes) {
  return std::unique_ptr<char[]>(new char[static_cast<std::size_t>(bytes)]);
}

struct StoredTensor {
  std::shared_ptr<const InputFile> file;
  std::string label;      // what messages call it
  std::string type_name;  // as the file spells it
  StoredType type;
  Shape shape;
  Index offset = 0;
  bool big_endian = false;
  bool column_major = false;

  bool is(DType dtype) const { return type.kind == stored_type(dtype).kind; }

  /// Whether some value might not fit.
  bool narrows_to(DType dtype) const {
    return !is(dtype) && (type.is_integer() || type.kind == Stored::f64);
  }

  void require_readable(DType dtype) const {
    const bool wants_float = stored_type(dtype).is_float();
    if (wants_float ? type.is_float() : type.is_integer()) return;
    file->refuse(label, " has dtype ", quote(type_name), ", but ",
                 wants_float ? "floats are needed: save it as fp16, bf16, fp32 or fp64"
                             : "integers are needed: save it as int32 or int64");
  }

  /// Rows first … first + count − 1 of the tensor seen as [rows, width].
  void read_rows(DType dtype, Index first, Index count, void* to) const {
    require_readable(dtype);
    if (first < 0 || count < 0 || count > shape.rows() - first) {
      file->refuse(label, " has ", shape.rows(), " rows, so ", count, " cannot be read from row ",
                   first);
    }
    const Index width = shape.width();
    if (count == 0 || width == 0) return;
    if (is(dtype)) return read_raw(first, count, static_cast<char*>(to));

    // A piece stays in cache between its read and its conversion.
    const Index piece = rows_in(column_major ? piece_elements : piece_elements / 16, count);
    const auto raw = host_buffer(piece * width * type.bytes);
    for (Index done = 0; done < count; done += piece) {
      const Index rows = std::min(piece, count - done);
      read_raw(first + done, rows, raw.get());
      char* place = static_cast<char*>(to) + done * width * stored_type(dtype).bytes;
      const Index fitted = convert_stored(dtype, place, type.kind, raw.get(), rows * width);
      if (fitted == rows * width) continue;
      file->refuse(label, " has a value in row ", first + done + fitted / width, ", column ",
                   fitted % width, " that is out of range for ", stored_type(dtype).safetensors,
                   "; it is stored as ", type_name);
    }
  }

  /// take(values, first, count) for each piece of the elements, in order.
  void for_each_piece(DType dtype,
                      const std::function<void(const void*, Index, Index)>& take) const {
    require_readable(dtype);
    if (shape.size() == 0) return;
    const Index width = shape.width();
    const Index piece = rows_in(piece_elements, shape.rows());
    const auto values = host_buffer(piece * width * stored_type(dtype).bytes);
    for (Index row = 0; row < shape.rows(); row += piece) {
      const Index rows = std::min(piece, shape.rows() - row);
      read_rows(dtype, row, rows, values.get());
      take(values.get(), row * width, rows * width);
    }
  }

  template <class B, class T>
  Tensor<B, T> read() const {
    require_readable(dtype_of<T>);
    require_memory<B>((file->name() + ": " + label).c_str(),
                      static_cast<double>(bytes_of<T>(shape.size())));
    auto tensor = Tensor<B, T>::uninitialized(shape);
    if constexpr (B::is_host) {
      read_rows(dtype_of<T>, 0, shape.rows(), tensor.mutable_data());
    } else {
      for_each_piece(dtype_of<T>, AnyTensor(tensor).write);
    }
    return tensor;
  }

 private:
  Index rows_in(Index elements, Index most) const {
    return std::clamp<Index>(elements / shape.width(), 1, most);
  }

  /// In the file's type, but row-major and little-endian.
  void read_raw(Index first, Index count, char* to) const {
    const Index row_bytes = shape.width() * type.bytes;
    if (column_major) {
      gather_columns(first, count, to);
    } else {
      file->read(offset + first * row_bytes, count * row_bytes, to);
    }
    if (!big_endian) return;
    for (Index at = 0; at < count * row_bytes; at += type.bytes)
      std::reverse(to + at, to + at + type.bytes);
  }

  /// In Fortran order each column is contiguous, with the leading axes reversed inside it.
  void gather_columns(Index first, Index count, char* to) const {
    std::vector<Index> places;
    for (Index row = first; row < first + count; ++row) {
      Index place = 0;
      Index rest = row;
      for (int axis = shape.rank() - 2; axis >= 0; --axis) {
        place = place * shape[axis] + rest % shape[axis];
        rest /= shape[axis];
      }
      places.push_back(place);
    }
    const auto [low, high] = std::minmax_element(places.begin(), places.end());
    const Index bytes = (*high - *low + 1) * type.bytes;
    const auto part = host_buffer(bytes);
    for (Index column = 0; column < shape.width(); ++column) {
      file->read(offset + (column * shape.rows() + *low) * type.bytes, bytes, part.get());
      Index at = column;
      for (const Index place : places) {
        std::copy_n(part.get() + (place - *low) * type.bytes, type.bytes, to + at * type.bytes);
        at += shape.width();
      }
    }
  }
};

/// A shape that a file states, with the file's name in any error.
inline Shape stored_shape(const InputFile& file, const std::string& label,
                          const std::vector<Index>& sizes) {
  try {
    return Shape(sizes);
  } catch (const Error& error) {
    file.refuse(label, ": ", error.what());
  }
}

}  // namespace hyperexpert::detail
