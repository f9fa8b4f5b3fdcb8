// NCCL between two processes. What would hang on GPUs, or is undefined there, is a violation.
// NOLINTBEGIN(readability-identifier-naming): NCCL's names

#include <nccl.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <memory>
#include <string>

struct ncclComm {
  int device = 0;
  cudaStream_t stream = nullptr;  // of the last call
  std::shared_ptr<bool> aborted = std::make_shared<bool>(false);
};

namespace {

std::string swap(const std::string& own) { return emulator::swap(emulator::Wire::nccl, own); }

template <class A>
void all_reduce(const void* from, void* to, std::size_t count) {
  const std::size_t bytes = count * sizeof(A);
  const std::string call = std::to_string(count) + " of " + std::to_string(sizeof(A));
  if (swap(call) != call) emulator::violation("the ranks' calls of ncclAllReduce do not match");
  emulator::require_device_memory(from, bytes);
  emulator::require_device_memory(to, bytes);
  const std::string other = swap({static_cast<const char*>(from), bytes});
  for (std::size_t i = 0; i < count; ++i) {
    A term = 0;
    std::memcpy(&term, other.data() + i * sizeof(A), sizeof(A));
    static_cast<A*>(to)[i] = static_cast<const A*>(from)[i] + term;
  }
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "invalid argument";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  std::snprintf(id->internal, sizeof id->internal, "%d %d", getpid(), ++made);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  if (size != 2 || rank < 0 || rank >= size) return ncclInvalidArgument;
  const std::string own(id.internal, sizeof id.internal);
  if (swap(own) != own || own[0] == 0) emulator::violation("the ranks have no common NCCL id");
  const auto other_has = [](int value) {
    return swap(std::to_string(value)) == std::to_string(value);
  };
  if (other_has(rank) || other_has(emulator::pci_bus)) return ncclInvalidUsage;
  *comm = new ncclComm;
  cudaGetDevice(&(*comm)->device);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->stream != nullptr) cudaStreamSynchronize(comm->stream);
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  *comm->aborted = true;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t /*op*/, ncclComm_t comm, cudaStream_t stream) {
  if (comm == nullptr) return ncclInvalidArgument;
  int device = 0;
  cudaGetDevice(&device);
  if (device != comm->device) emulator::violation("NCCL is called with another device current");
  ++emulator::counts.all_reduces;
  comm->stream = stream;
  emulator::enqueue(stream, [=, aborted = comm->aborted] {
    if (!*aborted) (type == ncclFloat64 ? all_reduce<double> : all_reduce<float>)(from, to, count);
  });
  return ncclSuccess;
}

// NOLINTEND(readability-identifier-naming)
