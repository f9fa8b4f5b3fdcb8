#pragma once

// The part of NCCL that the back end uses.
// NOLINTBEGIN(readability-identifier-naming, performance-enum-size)

#include <cuda_runtime.h>

#include <cstddef>

enum ncclResult_t { ncclSuccess, ncclInvalidArgument, ncclInvalidUsage };
enum ncclDataType_t { ncclFloat32, ncclFloat64 };
enum ncclRedOp_t { ncclSum };

using ncclComm_t = struct ncclComm*;

struct ncclUniqueId {
  char internal[128];
};

const char* ncclGetErrorString(ncclResult_t result);
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);
ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);

// NOLINTEND(readability-identifier-naming, performance-enum-size)
