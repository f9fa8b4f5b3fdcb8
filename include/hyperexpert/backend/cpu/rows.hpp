#pragma once

#include "hyperexpert/backend/cpu/eigen_cpu.hpp"
#include "hyperexpert/backend/cpu/isa.hpp"
#include "hyperexpert/backend/cpu/team.hpp"
#include "hyperexpert/backend/cpu/threads.hpp"
#include "hyperexpert/core/launch.hpp"

namespace hyperexpert {

/// Each thread takes an equal run of every part's rows.
template <class Body>
struct Kernel<RowsBatch<Body>, EigenCpu> {
  static void run(const RowsBatch<Body>& batch) {
    constexpr Index least_elements = 8192;
    Index work = 0;
    for (const Rows<Body>& part : batch.parts) work += part.count > 1 ? part.count * part.width : 0;
    const Index threads = detail::cpu::threads_for(work, least_elements);
    detail::cpu::parallel_for(threads, [&](Index thread) {
      for (const Rows<Body>& part : batch.parts) {
        run_rows(part.body, part.count * thread / threads, part.count * (thread + 1) / threads);
      }
    });
  }

 private:
  static void run_rows(const Body& shared, Index first, Index last) {
    detail::cpu::vectorised([&] {
      const Body body = shared;  // a local copy stays in registers: no store can alias it
      for (Index row = first; row < last; ++row) body(detail::cpu::Team{}, row);
    });
  }
};

template <class Body>
struct Kernel<Rows<Body>, EigenCpu> {
  static void run(const Rows<Body>& rows) { Kernel<RowsBatch<Body>, EigenCpu>::run({{&rows, 1}}); }
};

}  // namespace hyperexpert
