#pragma once

#include <sys/resource.h>

#include <chrono>
#include <cstdint>
#include <fstream>
#include <string>
#include <vector>

namespace benchmark {

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Warms up, and then times iterations for about `budget` seconds, and at least two.
template <class Work>
std::vector<double> time_iterations(const Work& work, double budget) {
  for (double spent = 0; spent < budget / 4;) spent += seconds_of(work);
  std::vector<double> times;
  for (double spent = 0; spent < budget || times.size() < 2;)
    spent += times.emplace_back(seconds_of(work));
  return times;
}

inline std::int64_t peak_resident_bytes() {
  // On Linux, getrusage starts from the peak of the process that ran this one.
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("VmHWM:")) return std::stoll(line.substr(6)) * 1024;
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
  return usage.ru_maxrss;  // in bytes there, and in KiB elsewhere
#else
  return std::int64_t{usage.ru_maxrss} * 1024;
#endif
}

}  // namespace benchmark
