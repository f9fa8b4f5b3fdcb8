#pragma once

// The threads that a job's allocation gives this process.

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <hyperexpert/backend/cpu.hpp>
#include <hyperexpert/mpi/communicator.hpp>
#include <span>
#include <thread>
#include <vector>

namespace example {

/// 1 for each core that this process may run on, and 0 for the others.
inline std::vector<double> allowed_cores() {
#ifdef __linux__
  cpu_set_t mask{};
  std::vector<double> allowed(CPU_SETSIZE, 1);
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) return allowed;
  for (std::size_t core = 0; core < allowed.size(); ++core)
    allowed[core] = CPU_ISSET(core, &mask) ? 1 : 0;
  return allowed;
#else
  return std::vector<double>(std::thread::hardware_concurrency(), 1);
#endif
}

/// Unless OMP_NUM_THREADS is set: each core counts in equal parts for the ranks of `node` that may
/// run on it, up to the cgroup's quota and Slurm's cores for a task.
inline void use_allocated_threads(const hyperexpert::Communicator& node = {}) {
  const std::vector<double> own = allowed_cores();
  std::vector<double> users = own;
  node.sum(std::span(users));
  if (std::getenv("OMP_NUM_THREADS") != nullptr) return;
  double cores = 0;
  double allowed = 0;
  for (std::size_t core = 0; core < own.size(); ++core) {
    cores += own[core] / std::max(users[core], 1.0);
    allowed += own[core];
  }
  // cpu_threads() is all the allowed cores, or the quota. Those who share them share that too.
  int threads = static_cast<int>(hyperexpert::cpu_threads() * cores / allowed + 1e-6);
  const char* slurm = std::getenv("SLURM_CPUS_PER_TASK");
  if (slurm != nullptr && std::atoi(slurm) > 0) threads = std::min(threads, std::atoi(slurm));
  hyperexpert::set_cpu_threads(std::max(threads, 1));
}

}  // namespace example
