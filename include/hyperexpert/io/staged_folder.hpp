#pragma once

// Replaces several files of a folder in one step.
//
// A rename replaces one name only, so the names are first made links through one more link:
//
//   NAME -> STAGE/current/NAME,  and  STAGE/current -> old,  where the old files have second names
//
// One rename points `current` to `new`, and then each file takes the place of its link. No other
// step changes what any name leads to, so wherever a process dies, readers see all the old files
// or all the new. The next writer clears away what it left.

#include <sys/file.h>

#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "hyperexpert/io/atomic_file.hpp"

namespace hyperexpert::detail {

class StagedFolder {
  using Path = std::filesystem::path;

 public:
  static constexpr const char* stage_name = ".hyperexpert-saving";

  /// Makes the folder, and waits for any other writer. Folders that it made go again if they stay
  /// empty.
  HX_COLD explicit StagedFolder(Path folder)
      : folder_(std::move(folder)), stage_(folder_ / stage_name) {
    std::error_code error;
    for (Path path = absolute(folder_, error); !error && !exists(path, error) && !error;
         path = path.parent_path())
      made_.push_back(path);
    while (!claim_stage()) {
    }
    check(settle());
    // Until the new files have the old ones' permissions. They still inherit the folder's group.
    permissions(stage_, std::filesystem::perms{S_IRWXG | S_IRWXO},
                std::filesystem::perm_options::remove, error);
  }

  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;

  ~StagedFolder() {  // NOLINT(bugprone-exception-escape): only if memory runs out
    if (!settle()) ::rmdir(stage_.c_str());
    for (const Path& path : made_) ::rmdir(path.c_str());
  }

  /// Where to write the file that is to have this name, which is relative to the folder.
  HX_COLD Path place(const Path& name) {
    names_.insert(name);
    return with_folders(stage_ / "new" / name);
  }

  /// The staged files take their names, and those of `removed` go. On a file system with no links,
  /// `keystone` is missing until the others are in place.
  HX_COLD void commit(const std::set<Path>& removed, const Path& keystone) {
    std::set<Path> all = removed;
    all.insert(names_.begin(), names_.end());
    std::string listed;
    for (const Path& name : all) {
      prepare(name);
      listed += name.string() + '\0';
    }
    write_file(stage_ / "names", listed);
    std::error_code error = make_links(all);
    if (error == std::errc::operation_not_permitted || error == std::errc::not_supported ||
        error == std::errc::function_not_supported)
      return replace_in_turn(all, keystone);
    check(error);
    permissions(stage_, status(folder_, error).permissions(), error);
    for (const char* part : {"old", "links", ""}) sync_folder(stage_ / part);
    for (const Path& name : all) move(stage_ / "links" / name, with_folders(folder_ / name));
    sync_folder(folder_);
    move(stage_ / "next", stage_ / "current");
    sync_folder(stage_);
    check(settle());
  }

 private:
  /// False if the writer that it waited for has removed the stage.
  bool claim_stage() {
    std::error_code error;
    create_directories(stage_, error);
    check(error);
    lock_ = Descriptor(::open(stage_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    if (lock_.get() < 0 && errno == ENOENT) return false;
    if (lock_.get() < 0) check({errno, std::generic_category()});
    return lock_while_named(lock_, stage_);
  }

  /// A new file is no more open to others than the one that it replaces.
  void prepare(const Path& name) const {
    const Path target = folder_ / name;
    std::error_code error;
    require(!is_directory(target, error), target.string(), ": cannot write it: this is a folder");
    require(!name.has_parent_path() || !is_symlink(target.parent_path(), error), target.string(),
            ": cannot write it: its folder is a link to another place");
    if (!names_.contains(name) || !exists(target, error)) return;
    using std::filesystem::perms;
    const perms lacking = ~status(target, error).permissions() & ~perms::owner_all & perms::all;
    permissions(stage_ / "new" / name, lacking, std::filesystem::perm_options::remove, error);
  }

  /// All that takes room is made before anything is replaced.
  std::error_code make_links(const std::set<Path>& names) const {
    std::error_code error;
    for (const Path& name : names) {
      const Path old = with_folders(stage_ / "old" / name);
      if (std::error_code absent; exists(folder_ / name, absent)) {
        // The hub's cache is made of links, and what they point to is not ours to replace.
        if (is_symlink(folder_ / name, absent)) {
          create_symlink(canonical(folder_ / name, absent), old, error);
        } else {
          create_hard_link(folder_ / name, old, error);
        }
      }
      if (!error) create_symlink(link_text(name), with_folders(stage_ / "links" / name), error);
      if (error) return error;
    }
    std::filesystem::create_directory_symlink("old", stage_ / "current", error);
    if (!error) std::filesystem::create_directory_symlink("new", stage_ / "next", error);
    return error;
  }

  static Path link_text(const Path& name) {
    Path up;
    for ([[maybe_unused]] const Path& part : name.parent_path()) up /= "..";
    return up / stage_name / "current" / name;
  }

  void replace_in_turn(const std::set<Path>& names, const Path& keystone) const {
    ::unlink((folder_ / keystone).c_str());
    for (const Path& name : names) {
      if (!names_.contains(name)) {
        ::unlink((folder_ / name).c_str());
      } else if (name != keystone) {
        move(stage_ / "new" / name, with_folders(folder_ / name));
      }
    }
    move(stage_ / "new" / keystone, folder_ / keystone);
  }

  /// Puts each current file in its link's place, and only then empties the stage.
  std::error_code settle() const {
    std::error_code error;
    std::ifstream names(stage_ / "names", std::ios::binary);
    if (!names.is_open() && errno != ENOENT) return {errno, std::generic_category()};
    for (std::string name; std::getline(names, name, '\0');) {
      const Path link = folder_ / name;
      if (read_symlink(link, error) == link_text(name)) {
        rename(stage_ / "current" / name, link, error);
        if (error == std::errc::no_such_file_or_directory) remove(link, error);
        if (error) return error;
      }
      if (Path(name).has_parent_path()) ::rmdir(link.parent_path().c_str());  // if it is empty
    }
    sync_folder(folder_);
    for (const char* part : {"names", ".names.partial", "current", "next", "links", "old", "new"}) {
      remove_all(stage_ / part, error);
      if (error) return error;
    }
    return {};
  }

  Path with_folders(Path file) const {
    std::error_code error;
    create_directories(file.parent_path(), error);
    check(error);
    return file;
  }

  void move(const Path& from, const Path& to) const {
    std::error_code error;
    rename(from, to, error);
    check(error);
  }

  void check(const std::error_code& error) const {
    require(!error, folder_.string(), ": cannot make or write this folder: ", error.message());
  }

  Path folder_;
  Path stage_;
  std::vector<Path> made_;  // the deepest first
  std::set<Path> names_;
  Descriptor lock_;
};

}  // namespace hyperexpert::detail
