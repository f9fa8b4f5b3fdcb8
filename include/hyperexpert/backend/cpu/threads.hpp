#pragma once

#include <cstdlib>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "hyperexpert/backend/cpu/cgroup.hpp"
#include "hyperexpert/core/error.hpp"
#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert {
namespace detail::cpu {

inline thread_local bool threads_were_set = false;

}  // namespace detail::cpu

/// The threads that the calling thread's ops use: OpenMP's count, or 1 without it. Unless someone
/// has chosen it, that is the cores that the process may run on, up to its cgroup's quota.
HX_OUTLINE int cpu_threads() {
#ifdef _OPENMP
  if (omp_in_parallel() != 0) return 1;
  static const int by_default = std::getenv("OMP_NUM_THREADS") ? 0 : omp_get_num_procs();
  const int count = omp_get_max_threads();
  if (count != by_default || detail::cpu::threads_were_set) return count;
  return detail::cpu::usable_cores(count, detail::cpu::cgroup_limits());
#else
  return 1;
#endif
}

/// Like OMP_NUM_THREADS, for the calling thread. Without OpenMP there is one thread regardless.
inline void set_cpu_threads(int count) {
  require(count > 0, "set_cpu_threads: the count must be at least 1, but is ", count);
#ifdef _OPENMP
  omp_set_num_threads(count);
  detail::cpu::threads_were_set = true;
#endif
}

namespace detail::cpu {

/// The library's one parallel loop. An exception must not leave an OpenMP region, so it is carried.
HX_OUTLINE void run_tasks(Index count, void (*task)(const void* context, Index i, Index count),
                          const void* context) {
#ifdef _OPENMP
  if (const int threads = count > 1 ? cpu_threads() : 1; threads > 1) {
    std::exception_ptr failure;
#pragma omp parallel for schedule(static, 1) num_threads(threads)
    for (Index i = 0; i < count; ++i) {
      try {
        task(context, i, count);
      } catch (...) {
#pragma omp critical(hyperexpert_failure)
        failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  for (Index i = 0; i < count; ++i) task(context, i, count);
}

/// task(i) for i < count, shared among the threads in turn.
template <class Task>
void parallel_for(Index count, const Task& task) {
  run_tasks(
      count,
      [](const void* context, Index i, Index /*count*/) {
        (*static_cast<const Task*>(context))(i);
      },
      &task);
}

/// How many threads to give `work`, if waking one is worth it from `least` up.
HX_OUTLINE Index threads_for(Index work, Index least) {
  if (work < 2 * least) return 1;
  const Index threads = cpu_threads();
  return work / least < threads ? work / least : threads;
}

}  // namespace detail::cpu
}  // namespace hyperexpert
