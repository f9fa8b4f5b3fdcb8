#pragma once

// NOLINTBEGIN(bugprone-casting-through-void): Open MPI's constants are such casts

// Open MPI's and MPICH's old C++ bindings warn, and need a library of their own.
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#endif
#include <mpi.h>

#include <algorithm>
#include <exception>
#include <memory>
#include <string>

#include "hyperexpert/mpi/communicator.hpp"

namespace hyperexpert {
namespace detail {

inline void check_mpi(const char* call, int status) {
  if (status == MPI_SUCCESS) return;
  std::string message(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(status, message.data(), &length);
  fail(call, ": ", message.c_str());
}

/// False also while an exception is in flight: the other ranks may never join a clean-up.
inline bool can_clean_up_mpi() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized == 0 && std::uncaught_exceptions() == 0;
}

/// Below MPI_THREAD_SERIALIZED, a call from another thread than MPI's own may corrupt its state.
inline void require_mpi_thread() {
  int level = 0;
  int is_main = 0;
  MPI_Query_thread(&level);
  MPI_Is_thread_main(&is_main);
  require(level >= MPI_THREAD_SERIALIZED || is_main != 0,
          "this MPI may be called only by the thread that started it; to use a Communicator from "
          "others, start MPI yourself, with MPI_Init_thread and MPI_THREAD_SERIALIZED");
}

inline void require_mpi_allows_threads(int granted) {
  require(granted >= MPI_THREAD_FUNNELED,
          "MpiSession: this MPI grants only MPI_THREAD_SINGLE, but the kernels and the cache's "
          "reader run threads of their own; use an MPI that was built with thread support");
}

class MpiCollectives final : public Collectives {
 public:
  explicit MpiCollectives(MPI_Comm owned) : comm_(owned) {
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
  }

  ~MpiCollectives() override {
    if (can_clean_up_mpi()) MPI_Comm_free(&comm_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void sum(DType dtype, void* values, Index count) const override {
    require_mpi_thread();
    const bool is_narrow = dtype == DType::fp32 || dtype == DType::int32;
    MPI_Datatype type = is_narrow ? MPI_INT32_T : MPI_INT64_T;
    if (dtype == DType::fp32 || dtype == DType::fp64) type = is_narrow ? MPI_FLOAT : MPI_DOUBLE;
    for (Index first = 0; first < count; first += most) {
      check_mpi(
          "MPI_Allreduce",
          MPI_Allreduce(MPI_IN_PLACE, static_cast<char*>(values) + first * (is_narrow ? 4 : 8),
                        static_cast<int>(std::min(most, count - first)), type, MPI_SUM, comm_));
    }
  }

  void broadcast(void* bytes, Index count) const override {
    require_mpi_thread();
    for (Index first = 0; first < count; first += most) {
      check_mpi("MPI_Bcast",
                MPI_Bcast(static_cast<char*>(bytes) + first,
                          static_cast<int>(std::min(most, count - first)), MPI_BYTE, 0, comm_));
    }
  }

  std::shared_ptr<const Collectives> split(int color) const override {
    require_mpi_thread();
    MPI_Comm part{};
    check_mpi("MPI_Comm_split", MPI_Comm_split(comm_, color, rank_, &part));
    return std::make_shared<MpiCollectives>(part);
  }

  std::shared_ptr<const Collectives> node() const override {
    require_mpi_thread();
    MPI_Comm part{};
    check_mpi("MPI_Comm_split_type",
              MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &part));
    return std::make_shared<MpiCollectives>(part);
  }

 private:
  static constexpr Index most = Index{1} << 27;  // in one call: MPI counts in an int

  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace detail

/// The ranks of one of the caller's own MPI communicators, whose messages stay apart from ours.
inline Communicator mpi_communicator(MPI_Comm ranks) {
  detail::require_mpi_thread();
  MPI_Comm copy{};
  detail::check_mpi("MPI_Comm_dup", MPI_Comm_dup(ranks, &copy));
  return Communicator(std::make_shared<detail::MpiCollectives>(copy));
}

/// Starts MPI, unless the program has, and ends what it started. If an exception ends its life it
/// does not wait for the other ranks: once the process exits, mpirun ends them.
class MpiSession {
 public:
  MpiSession() {
    int started = 0;
    int finalized = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&finalized);
    require(finalized == 0, "MpiSession: MPI has ended, and a process can start it only once");
    owns_ = started == 0;
    if (owns_) {
      int provided = 0;
      detail::check_mpi("MPI_Init_thread",
                        MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided));
      detail::require_mpi_allows_threads(provided);
    }
    world_ = mpi_communicator(MPI_COMM_WORLD);
  }

  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;

  ~MpiSession() {
    world_ = {};
    if (owns_ && detail::can_clean_up_mpi()) MPI_Finalize();
  }

  /// All the ranks that mpirun started.
  const Communicator& world() const { return world_; }

 private:
  Communicator world_;
  bool owns_ = false;
};

}  // namespace hyperexpert

// NOLINTEND(bugprone-casting-through-void)
