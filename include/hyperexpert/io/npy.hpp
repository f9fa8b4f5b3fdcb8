#pragma once

#include <charconv>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/io/output_tensor.hpp"

namespace hyperexpert {

struct NpyOptions {
  /// NumPy has no bfloat16, so some tools save its bits as 16-bit integers. The file cannot tell.
  bool uint16_is_bfloat16 = false;
};

namespace detail {

inline constexpr std::string_view npy_magic = "\x93NUMPY";
inline constexpr Index max_npy_header_bytes = 1 << 16;

/// Reads a Python literal such as {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }.
class NpyHeader {
 public:
  std::string descr;
  bool fortran_order = false;
  std::vector<Index> shape;

  NpyHeader(const InputFile& file, std::string_view text) : file_(&file), rest_(text) {
    std::set<std::string> keys;
    expect(take("{"));
    until("}", [&] {
      const std::string key = string();
      expect(keys.insert(key).second && take(":"));
      value(key);
    });
    expect(keys.size() == 3);
  }

 private:
  void value(const std::string& key) {
    if (key == "descr") {
      if (take("[")) file_->refuse("this array has named fields; save each as a plain array");
      descr = string();
    } else if (key == "fortran_order") {
      fortran_order = take("True");
      expect(fortran_order || take("False"));
    } else {
      expect(key == "shape" && take("("));
      until(")", [&] { shape.push_back(size()); });
    }
  }

  /// Items with commas between them, and perhaps one after the last.
  template <class Item>
  void until(std::string_view closer, const Item& item) {
    while (!take(closer)) {
      item();
      if (!take(",")) return expect(take(closer));
    }
  }

  std::string string() {
    const char mark = take("\"") ? '"' : '\'';
    expect(mark == '"' || take("'"));
    const std::size_t end = rest_.find(mark);
    expect(end != std::string_view::npos);
    std::string text(rest_.substr(0, end));
    rest_.remove_prefix(end + 1);
    return text;
  }

  Index size() {
    Index number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    expect(error == std::errc{});
    rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
    take("L");  // Python 2
    return number;
  }

  bool take(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    const bool found = rest_.starts_with(token);
    if (found) rest_.remove_prefix(token.size());
    return found;
  }

  void expect(bool condition) const {
    if (!condition) file_->refuse("the .npy header is damaged at ", quote(rest_.substr(0, 24)));
  }

  const InputFile* file_;
  std::string_view rest_;
};

/// The magic, a version, the header's length (16 bits in version 1, else 32), the header, the data.
inline StoredTensor parse_npy(const std::shared_ptr<const InputFile>& file,
                              const NpyOptions& options) {
  const std::string head = file->text(0, 12);
  if (!head.starts_with(npy_magic)) {
    file->refuse_lookalikes();
    if (!npy_magic.starts_with(head))
      file->refuse("this is not a .npy file; write it with numpy.save");
  }
  file->require_size(12);
  const int version = static_cast<unsigned char>(head[6]);
  if (version < 1 || version > 3)
    file->refuse("this is .npy version ", version, ", but only 1 to 3 are known");
  const Index start = version == 1 ? 10 : 12;
  Index length = 0;
  std::memcpy(&length, &head[8], static_cast<std::size_t>(start - 8));
  if (length > max_npy_header_bytes)
    file->refuse("the header claims ", length, " bytes, but the limit is ", max_npy_header_bytes);
  file->require_size(start + length);
  const std::string text = file->text(start, length);
  const NpyHeader header(*file, text);

  const std::string code = header.descr.substr(header.descr.find_first_of("<>|=") == 0 ? 1 : 0);
  if (code.starts_with('O')) {
    file->refuse("this array holds pickled Python objects; convert it to one array of numbers, ",
                 "for example with numpy.concatenate(items).astype('float32')");
  }
  StoredType type = find_stored_type(&StoredType::npy, code);
  if (type.kind == Stored::other) {
    file->refuse("the dtype ", quote(header.descr),
                 " is not supported; convert the array with .astype('float32')");
  }
  if (options.uint16_is_bfloat16 && type.is_integer() && type.bytes == 2)
    type = stored_type(DType::bf16);
  const Shape shape = stored_shape(*file, "the array", header.shape);
  const Index end = start + length + shape.size() * type.bytes;
  file->require_size(end);
  if (file->size() > end) {
    file->refuse(file->size() - end, " trailing bytes follow the array; if several arrays were ",
                 "saved into this file, concatenate them and save once");
  }
  return {.file = file,
          .label = "the array",
          .type_name = header.descr,
          .type = type,
          .shape = shape,
          .offset = start + length,
          .big_endian = header.descr.starts_with('>'),
          .column_major = header.fortran_order && shape.rank() > 1};
}

}  // namespace detail

/// A NumPy .npy file, in either byte order and either axis order. It reads as Safetensors does.
class Npy {
 public:
  explicit Npy(const std::filesystem::path& path, const NpyOptions& options = {})
      : array_(detail::parse_npy(std::make_shared<detail::InputFile>(path), options)) {}

  const Shape& shape() const { return array_.shape; }

  /// As the file spells it: "<f4", "|V2" and so on.
  const std::string& dtype() const { return array_.type_name; }

  template <class B, class T>
  Tensor<B, T> read() const {
    return as(dtype_of<T>).template read<B, T>();
  }

  /// `count` rows of the array seen as [rows, width], into memory on the host.
  template <Element T>
  void read_rows(Index first_row, Index count, T* out) const {
    as(dtype_of<T>).read_rows(dtype_of<T>, first_row, count, out);
  }

 private:
  const detail::StoredTensor& as(DType wanted) const {
    if (detail::stored_type(wanted).is_float() && array_.type.is_integer() &&
        array_.type.bytes == 2) {
      array_.file->refuse("the dtype ", detail::quote(dtype()),
                          " is ambiguous: it may be integers ",
                          "or the bits of bfloat16. If it is bfloat16, say so with the option ",
                          "uint16_is_bfloat16, or save array.view('V2')");
    }
    return array_;
  }

  detail::StoredTensor array_;
};

/// Writes a tensor of any back end and type, atomically. bfloat16 is stored as '<V2'.
inline void save_npy(const std::filesystem::path& path, const detail::AnyTensor& tensor) {
  std::string header = detail::concat("{'descr': '<", detail::stored_type(tensor.dtype).npy,
                                      "', 'fortran_order': False, 'shape': (");
  for (const Index size : tensor.shape) header += std::to_string(size) + ", ";
  header += "), }";
  constexpr std::size_t prefix = 10;
  header.resize((prefix + header.size()) / 64 * 64 + 63 - prefix, ' ');  // aligns the data
  header += '\n';

  detail::AtomicFile file(path);
  file.append(detail::npy_magic);
  file.append(std::string{1, 0, static_cast<char>(header.size() % 256),
                          static_cast<char>(header.size() / 256)});
  file.append(header);
  detail::append_elements(file, detail::as_output(tensor));
  file.commit();
}

}  // namespace hyperexpert
