#pragma once

// Runs a program as one of mpirun's ranks, or alone. Alone it never starts MPI.

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <hyperexpert/mpi/replicas.hpp>
#include <iostream>
#include <optional>
#include <string>
#include <thread>

#ifdef HYPEREXPERT_WITH_MPI
#include <hyperexpert/mpi.hpp>
#endif

#include "resumable.hpp"

namespace example {

class Cluster {
 public:
  /// All ranks. Only rank 0's std::cout prints.
  hx::Communicator world;
  /// The place among the ranks on this machine, which chooses a GPU.
  int local_rank = 0;

  /// Like example::run. An error on any rank ends all of them, with its message.
  template <class Body>
  int run(CLI::App& app, int argc, char** argv, const Body& body) {
    std::optional<std::string> failure;
    int status = 0;
    try {
      join();
      require_not_a_lone_copy();
      use_allocated_threads(world.node());
      parse(app, argc, argv);
      body();
    } catch (const CLI::ParseError& error) {  // the same on every rank
      status = world.rank() == 0 ? app.exit(error) : error.get_exit_code();
    } catch (const std::exception& error) {
      failure = describe(app, error);
    }
    return leave(failure) ? status : 1;
  }

 private:
  static void print_error(const std::string& message) { std::cerr << "error: " + message + '\n'; }

  /// Copies that know nothing of each other would each do all the work, and write the same files.
  void require_not_a_lone_copy() const {
    for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE",
                             "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"}) {
      const char* value = std::getenv(name);
      const int copies = value != nullptr ? std::atoi(value) : 1;
      hx::require(copies <= 1 || world.size() > 1, name, " says that ", copies,
                  " copies of this program were started, but it finds no other; ", remedy,
                  ". If each copy has work of its own, unset ", name);
    }
  }

#ifdef HYPEREXPERT_WITH_MPI
  static constexpr const char* remedy =
      "start it with the mpirun of the MPI that it was built with, or with srun --mpi=pmix";

  // NOLINTBEGIN(bugprone-casting-through-void): Open MPI's constants are such casts
  void join() {
    // What Open MPI's, MPICH's and Slurm's launchers set.
    if (!std::getenv("OMPI_COMM_WORLD_SIZE") && !std::getenv("PMIX_RANK") &&
        !std::getenv("PMI_RANK"))
      return;
    world = session_.emplace().world();
    if (world.rank() > 0) std::cout.setstate(std::ios::failbit);
    local_rank = world.node().rank();
    // mpirun kills its ranks a second after it passes on SIGTERM, but waits after SIGUSR1.
    std::signal(SIGUSR1, [](int /*signal*/) { stop_requested = true; });
  }

  /// Waits for all ranks, and returns whether all succeeded. If all arrive, the lowest that failed
  /// speaks for them. A failed rank waits only briefly, since the others may be waiting for it.
  bool leave(const std::optional<std::string>& failure) const {
    using namespace std::chrono_literals;
    using Clock = std::chrono::steady_clock;
    if (world.size() == 1) {
      if (failure) print_error(*failure);
      return !failure;
    }
    const auto patience = Clock::now() + 1s + std::min(world.rank(), 20) * 100ms;
    int first_failed = failure ? world.rank() : world.size();
    MPI_Request request{};
    MPI_Iallreduce(MPI_IN_PLACE, &first_failed, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD, &request);
    for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
      if (failure && Clock::now() > patience) {
        print_error("rank " + std::to_string(world.rank()) + ": " + *failure);
        MPI_Abort(MPI_COMM_WORLD, 1);
      }
      std::this_thread::sleep_for(2ms);  // leaves the core to ranks that still work
    }
    if (first_failed == world.rank()) print_error(*failure);
    return first_failed == world.size();
  }
  // NOLINTEND(bugprone-casting-through-void)

  std::optional<hx::MpiSession> session_;
#else
  static constexpr const char* remedy =
      "it was built without MPI: install MPI (libopenmpi-dev) and build it again";

  static void join() {}

  static bool leave(const std::optional<std::string>& failure) {
    if (failure) print_error(*failure);
    return !failure;
  }
#endif
};

}  // namespace example
