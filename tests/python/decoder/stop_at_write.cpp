// Preloaded into a program, this counts the calls that change files, and acts on number STOP_AT.
//
//   STOP_BY=kill   ends the process there, with status 99
//   STOP_BY=full   fails that call and all later ones that need room, as a full disk does
//   STOP_BY=fat    has no links, as some file systems do
//
// If the program makes that many calls, the file STOP_MARK is made.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/types.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

namespace {

int calls = 0;

bool stops_by(const char* way) { return std::strcmp(std::getenv("STOP_BY"), way) == 0; }

template <class Result = int, class... Arguments>
Result counted(const char* name, bool needs_room, Arguments... arguments) {
  if (++calls >= std::atoi(std::getenv("STOP_AT"))) {
    ::creat(std::getenv("STOP_MARK"), 0600);
    if (stops_by("kill")) std::_Exit(99);
    errno = ENOSPC;
    if (stops_by("full") && needs_room) return -1;
  }
  errno = EPERM;
  if (stops_by("fat") && (std::strcmp(name, "link") == 0 || std::strcmp(name, "symlink") == 0))
    return -1;
  return reinterpret_cast<Result (*)(Arguments...)>(::dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

extern "C" {

ssize_t write(int file, const void* data, size_t size) {
  return counted<ssize_t>("write", file > 2, file, data, size);
}
int fsync(int /*file*/) { return 0; }  // a process that dies loses nothing by it, and it is slow
int mkdir(const char* path, mode_t mode) { return counted("mkdir", true, path, mode); }
int link(const char* from, const char* to) { return counted("link", true, from, to); }
int symlink(const char* from, const char* to) { return counted("symlink", true, from, to); }
int rename(const char* from, const char* to) { return counted("rename", true, from, to); }
int remove(const char* path) { return counted("remove", false, path); }
int unlink(const char* path) { return counted("unlink", false, path); }
int unlinkat(int at, const char* path, int flags) {
  return counted("unlinkat", false, at, path, flags);
}
}
