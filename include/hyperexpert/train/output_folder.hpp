#pragma once

// What keeps an output folder whole: one writer at a time, and a mark while it is incomplete.

#include <sys/file.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include "hyperexpert/data/layer_folders.hpp"
#include "hyperexpert/io/atomic_file.hpp"
#include "hyperexpert/report/markup.hpp"

namespace hyperexpert {
namespace detail {

inline void make_folder(const std::filesystem::path& path) {
  std::error_code error;
  create_directories(path, error);
  require(!error, "cannot make the folder ", path.string(), ": ", error.message());
}

/// Does nothing to a folder that holds anything, or to a link.
inline void remove_if_empty(const std::filesystem::path& folder) { ::rmdir(folder.c_str()); }

/// The bytes that can be written into a folder, which need not exist yet.
HX_COLD double free_bytes(const std::filesystem::path& out) {
  std::filesystem::path existing = absolute(out);
  while (!exists(existing)) existing = existing.parent_path();
  require(is_directory(existing), "cannot write into ", out.string(), ": ", existing.string(),
          " is not a folder");
  return static_cast<double>(space(existing).available);
}

/// Files that are there already, with `replaced` in their names, count as room.
HX_COLD void require_disk(const std::filesystem::path& out, const char* what, double bytes,
                          const char* replaced) {
  double room = free_bytes(out);
  if (bytes > room && exists(out)) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(out)) {
      std::error_code gone;  // another rank may just have removed it
      const auto size = static_cast<double>(entry.file_size(gone));
      if (!gone && entry.path().filename().string().find(replaced) != std::string::npos)
        room += size;
    }
  }
  require(bytes <= room, out.string(), ": ", what, " need ",
          format_count(static_cast<Index>(std::min(bytes, 9e18))),
          " bytes, but the disk has room for ", format_count(static_cast<Index>(room)));
}

}  // namespace detail

/// Makes a folder, proves that it can be written, and keeps other writers out. The lock is the
/// kernel's, so it ends with its process. Folders that it made go again if they stay empty.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder) {
    require(!folder.empty(), "`out` is empty, but must name a folder");
    std::error_code error;
    for (auto path = absolute(folder); !exists(path, error) && !error; path = path.parent_path())
      made_.push_back(path);
    detail::make_folder(folder);
    descriptor_ = detail::Descriptor(::open(folder.c_str(), O_RDONLY | O_CLOEXEC));
    require(descriptor_.get() >= 0, "cannot open the folder ", folder.string(), ": ",
            detail::system_message());
    // Some cluster file systems have no locks: there, one writer at a time is the caller's duty.
    require(::flock(descriptor_.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK,
            "another run is writing ", folder.string(), ": wait for it, or choose another `out`");
    const detail::AtomicFile probe(folder / "metrics.jsonl");  // never committed
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() {
    for (const std::filesystem::path& path : made_) detail::remove_if_empty(path);
  }

 private:
  std::vector<std::filesystem::path> made_;  // the deepest first
  detail::Descriptor descriptor_;
};

/// Until mark_finished, readers refuse the folder, and name the program that left it so.
inline void mark_unfinished(const std::filesystem::path& folder, const std::string& program) {
  detail::make_folder(folder);
  detail::write_file(folder / unfinished_mark, program + '\n');
}

inline void mark_finished(const std::filesystem::path& folder) { remove(folder / unfinished_mark); }

}  // namespace hyperexpert
