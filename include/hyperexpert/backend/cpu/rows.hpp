#pragma once

#include "hyperexpert/backend/cpu/eigen_cpu.hpp"
#include "hyperexpert/backend/cpu/isa.hpp"
#include "hyperexpert/backend/cpu/team.hpp"
#include "hyperexpert/backend/cpu/threads.hpp"
#include "hyperexpert/core/kernels/launch.hpp"

namespace hyperexpert {
namespace detail::cpu {

/// One thread's equal run of the rows of a Rows<Body>. It has no type in its signature, so that all
/// kernels share the code that starts threads.
template <class Body>
void run_share(const void* untyped, Index thread, Index threads) {
  const auto& rows = *static_cast<const Rows<Body>*>(untyped);
  const Index first = rows.count * thread / threads;
  const Index last = rows.count * (thread + 1) / threads;
  vectorised([&] {
    const Body body = rows.body;  // a local copy stays in registers: no store can alias it
    for (Index row = first; row < last; ++row) body(Team{}, row);
  });
}

/// In elements. A single row cannot be shared.
inline Index work_of(Index count, Index width) { return count > 1 ? count * width : 0; }

inline constexpr Index least_elements = 8192;

}  // namespace detail::cpu

template <class Body>
struct Kernel<Rows<Body>, EigenCpu> {
  static void run(const Rows<Body>& rows) {
    namespace cpu = detail::cpu;
    cpu::run_tasks(cpu::threads_for(cpu::work_of(rows.count, rows.width), cpu::least_elements),
                   cpu::run_share<Body>, &rows);
  }
};

template <class Body>
struct Kernel<RowsBatch<Body>, EigenCpu> {
  static void run(const RowsBatch<Body>& batch) {
    namespace cpu = detail::cpu;
    Index work = 0;
    for (const Rows<Body>& part : batch.parts) work += cpu::work_of(part.count, part.width);
    const Index threads = cpu::threads_for(work, cpu::least_elements);
    cpu::parallel_for(threads, [&](Index thread) {
      for (const Rows<Body>& part : batch.parts) cpu::run_share<Body>(&part, thread, threads);
    });
  }
};

}  // namespace hyperexpert
