#pragma once

#include <sys/file.h>

#include <filesystem>
#include <string_view>

#include "hyperexpert/io/input_file.hpp"

namespace hyperexpert::detail {

/// Where a file is written. It is always the same, so the next writer reuses what a killed one
/// left.
inline std::filesystem::path partial_path(const std::filesystem::path& path) {
  return path.parent_path() / ('.' + path.filename().string().substr(0, 200) + ".partial");
}

/// A new name is on disk once its folder is. Not every file system can sync a folder.
inline void sync_folder(const std::filesystem::path& path) {
  const Descriptor folder(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  ::fsync(folder.get());
}

/// Waits for any other writer. False if that one has since renamed or removed what was opened.
inline bool lock_while_named(const Descriptor& opened, const std::filesystem::path& path) {
  // Some cluster file systems have no locks: there, one writer at a time is the caller's duty.
  if (::flock(opened.get(), LOCK_EX) != 0) return errno != EINTR;
  struct stat held{};
  struct stat named{};
  return ::fstat(opened.get(), &held) == 0 && ::stat(path.c_str(), &named) == 0 &&
         named.st_ino == held.st_ino;
}

/// A file that takes its name only once it is complete and on disk.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path) : name_(path.string()) {
    std::error_code error;
    target_ = std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
    struct stat old{};
    const bool exists = ::stat(path.c_str(), &old) == 0;
    require(!error, name_, ": cannot write it: ", error.message());
    require(target_.has_filename() && (!exists || S_ISREG(old.st_mode)), name_,
            ": cannot write it: this is a folder or a device, not a file");
    partial_ = partial_path(target_);
    while (!claim_partial()) {
    }
    if (exists) ::fchmod(descriptor_.get(), (old.st_mode & 0777) | S_IWUSR);
    check(::ftruncate(descriptor_.get(), 0) == 0);
  }

  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  ~AtomicFile() {
    if (!committed_) ::unlink(partial_.c_str());
  }

  /// Takes away every permission that `most` lacks, but the owner's to read and write.
  void restrict_to(mode_t most) {
    struct stat now{};
    check(::fstat(descriptor_.get(), &now) == 0);
    ::fchmod(descriptor_.get(), (now.st_mode & most & 0777) | S_IRUSR | S_IWUSR);
  }

  void append(std::string_view bytes) {
    while (!bytes.empty()) {
      const auto written = ::write(descriptor_.get(), bytes.data(), bytes.size());
      check(written >= 0 || errno == EINTR);
      if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
    }
  }

  void commit() {
    check(::fsync(descriptor_.get()) == 0);
    check(::rename(partial_.c_str(), target_.c_str()) == 0);
    committed_ = true;
    sync_folder(target_.parent_path());
  }

 private:
  bool claim_partial() {
    descriptor_ =
        Descriptor(::open(partial_.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
    check(descriptor_.get() >= 0);
    return lock_while_named(descriptor_, partial_);
  }

  void check(bool succeeded) const {
    if (succeeded) return;
    const int cause = errno;
    const std::string message = system_message();
    const bool is_full = cause == ENOSPC || cause == EDQUOT || cause == EFBIG;
    fail(name_, ": cannot write it: ", message, cause == ENOENT ? "; create its folder first" : "",
         is_full ? "; the disk or quota is full, and any earlier file of this name is intact" : "");
  }

  std::string name_;
  std::filesystem::path target_;  // with links resolved, so that a link stays one
  std::filesystem::path partial_;
  Descriptor descriptor_;
  bool committed_ = false;
};

inline void write_file(const std::filesystem::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.append(bytes);
  file.commit();
}

/// A piece at a time, and readable by nobody who could not read the source.
inline void write_copy(const std::filesystem::path& path, const InputFile& source) {
  constexpr Index piece = Index{1} << 20;
  AtomicFile file(path);
  file.restrict_to(source.permissions());
  for (Index at = 0; at < source.size(); at += piece) file.append(source.text(at, piece));
  file.commit();
}

}  // namespace hyperexpert::detail
