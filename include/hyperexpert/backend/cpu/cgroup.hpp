#pragma once

// What a container or a batch job may use. Linux reports the machine's memory and cores to all of
// them, and enforces their control groups' limits by killing and throttling.

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <fstream>
#include <string>

#include "hyperexpert/core/config.hpp"

namespace hyperexpert::detail::cpu {

/// Infinite where there is no limit.
struct CgroupLimits {
  double bytes = HUGE_VAL;
  double cpus = HUGE_VAL;
};

/// A file's first or second number. "max", −1 and no file all mean that there is no limit.
inline double read_limit(const std::string& path, int position = 1) {
  std::ifstream file(path);
  file.imbue(std::locale::classic());
  double value = 0;
  while (position-- > 0) file >> value;
  return file && value > 0 ? value : HUGE_VAL;
}

/// The tightest limits of this process's groups and of those above them, in cgroup v1 and v2. A
/// container sees its own group at the top, so the folders that it cannot see do no harm.
HX_COLD CgroupLimits read_cgroup_limits(const std::string& root = "") {
  CgroupLimits limits;
  std::ifstream groups(root + "/proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(std::getline(std::getline(groups, id, ':'), controllers, ':'), group)) {
    const bool v2 = controllers.empty();
    std::string top = root + "/sys/fs/cgroup/";
    top += controllers;
    for (bool more = true; more;) {
      const std::string folder = top + group;
      const double bytes = read_limit(folder + (v2 ? "/memory.max" : "/memory.limit_in_bytes"));
      const double quota = read_limit(folder + (v2 ? "/cpu.max" : "/cpu.cfs_quota_us"));
      const double period =
          read_limit(folder + (v2 ? "/cpu.max" : "/cpu.cfs_period_us"), v2 ? 2 : 1);
      limits.bytes = std::min(limits.bytes, bytes);
      if (period < HUGE_VAL) limits.cpus = std::min(limits.cpus, quota / period);
      more = group.starts_with('/');
      if (more) group.erase(group.rfind('/'));
    }
  }
  return limits;
}

inline const CgroupLimits& cgroup_limits() {
  static const CgroupLimits limits = read_cgroup_limits();
  return limits;
}

inline std::size_t usable_memory(const CgroupLimits& limits) {
  const double installed =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  return static_cast<std::size_t>(std::min(installed, limits.bytes));
}

inline int usable_cores(int cores, const CgroupLimits& limits) {
  return static_cast<int>(std::min<double>(cores, std::ceil(limits.cpus)));
}

}  // namespace hyperexpert::detail::cpu
