#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "hyperexpert/core/error.hpp"
#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert::detail {

static_assert(std::endian::native == std::endian::little, "files need a little-endian machine");

inline std::string system_message() { return std::generic_category().message(errno); }

/// Owns what open() returned.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  int get() const { return number_; }

 private:
  int number_;
};

/// An open file, which several threads may read at once. It is never mapped: mapped pages count as
/// a process's memory, and a mapped file that shrinks kills it.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path)
      : name_(path.string()), descriptor_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    struct stat status{};
    if (descriptor_.get() < 0 || ::fstat(descriptor_.get(), &status) != 0)
      refuse("cannot open it: ", system_message());
    if (S_ISDIR(status.st_mode)) refuse("this is a folder; name a file in it");
    if (!S_ISREG(status.st_mode)) refuse("this is a pipe or a device; save its data to a file");
    size_ = status.st_size;
    permissions_ = status.st_mode & 0777;
  }

  const std::string& name() const { return name_; }
  Index size() const { return size_; }
  mode_t permissions() const { return permissions_; }

  void read(Index offset, Index bytes, void* to) const {
    for (Index done = 0; done < bytes;) {
      const Index got =
          ::pread(descriptor_.get(), static_cast<char*>(to) + done,
                  static_cast<std::size_t>(std::min(bytes - done, Index{1} << 30)), offset + done);
      if (got == 0) refuse("the file was cut off at byte ", offset + done, " while it was open");
      if (got < 0 && errno != EINTR) refuse("cannot read it: ", system_message());
      done += std::max<Index>(got, 0);
    }
  }

  /// Up to `bytes` bytes: fewer where the file ends first.
  std::string text(Index offset, Index bytes) const {
    bytes = std::max<Index>(std::min(bytes, size_ - offset), 0);
    std::string result(static_cast<std::size_t>(bytes), '\0');
    read(offset, bytes, result.data());
    return result;
  }

  /// Throws an Error that starts with the file's name.
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(name_, ": ", parts...);
  }

  void require_size(Index needed) const {
    if (size_ >= needed) return;
    refuse("the file is truncated: it has ", size_, " bytes, but needs at least ", needed,
           "; it was cut off, so download or write it again");
  }

  /// Says what the file is instead, if it is something that people mistake for a tensor file.
  void refuse_lookalikes() const {
    using namespace std::string_view_literals;
    const std::string head = text(0, 512);
    const bool is_zip = head.starts_with("PK\3\4") || head.starts_with("PK\5\6");
    if (head.empty()) refuse("the file is empty; download or write it again");
    if (head.starts_with("version https://git-lfs"))
      refuse("this is a Git LFS pointer, not the data; run `git lfs pull` to fetch the data");
    if (is_zip && head.find(".npy") != std::string::npos) {
      refuse("this is a NumPy .npz archive; unzip it to get .npy files, or convert it with ",
             "safetensors.numpy.save_file(dict(numpy.load(path)), new_path)");
    }
    if (is_zip || (head[0] == '\x80' && head[1] >= 2 && head[1] <= 5)) {
      refuse("this is a pickle or a zip archive, as torch.save writes; convert it with ",
             "safetensors.torch.save_file(torch.load(path), new_path)");
    }
    if (head.starts_with("\x1f\x8b")) refuse("this is compressed with gzip; unpack it first");
    if (head.starts_with("<!") || head.starts_with("<html"))
      refuse("this is a web page, not the data; download the raw file");
    if (head.starts_with("\xff\xfe{\0"sv) || head.starts_with("\xfe\xff\0{"sv))
      refuse("this is JSON in UTF-16; save it as UTF-8");
  }

 private:
  std::string name_;
  Descriptor descriptor_;
  Index size_ = 0;
  mode_t permissions_ = 0;
};

/// Text from a file, short enough for a message and with no control characters.
inline std::string quote(std::string_view text) {
  constexpr std::size_t longest = 200;
  std::string shown(text.substr(0, longest));
  std::replace_if(shown.begin(), shown.end(), [](unsigned char c) { return c < ' '; }, '?');
  return '\'' + shown + (text.size() > longest ? "...'" : "'");
}

}  // namespace hyperexpert::detail
