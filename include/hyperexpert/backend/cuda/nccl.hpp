#pragma once

// Sums between the GPUs of several processes. Only with HYPEREXPERT_WITH_NCCL.

#include <nccl.h>

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "hyperexpert/backend/cuda/context.hpp"

namespace hyperexpert::detail::cuda {

inline void check(ncclResult_t status, const char* call) {
  if (status == ncclSuccess) return;
  forget_failure();
  fail(call, " failed: ", ncclGetErrorString(status), "; NCCL_DEBUG=WARN shows more");
}

class NcclLink {
 public:
  /// All ranks of a Communicator call this together. It gives null on all if any two share a GPU,
  /// which NCCL does not allow.
  template <class Ranks>
  static std::shared_ptr<NcclLink> connect(const Ranks& ranks) {
    if (ranks.any(shares_its_gpu(ranks.node()))) return nullptr;
    Device::get().make_current();
    ncclUniqueId id{};
    if (ranks.rank() == 0) check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    ranks.broadcast(std::span(&id, 1));
    return std::make_shared<NcclLink>(ranks.size(), id, ranks.rank());
  }

  NcclLink(int size, const ncclUniqueId& id, int rank) {
    check(ncclCommInitRank(&comm_, size, id, rank), "ncclCommInitRank");
  }
  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;

  /// ncclCommDestroy waits for queued sums, which after an error the others may never join.
  ~NcclLink() {
    static_cast<void>(std::uncaught_exceptions() > 0 ? ncclCommAbort(comm_)
                                                     : ncclCommDestroy(comm_));
  }

  /// Queues the replacement of each value by its sum over the ranks.
  template <std::floating_point A>
  void sum(A* values, Index count) const {
    const ncclDataType_t type = std::same_as<A, double> ? ncclFloat64 : ncclFloat32;
    check(ncclAllReduce(values, values, static_cast<std::size_t>(count), type, ncclSum, comm_,
                        Context::get().stream),
          "ncclAllReduce");
  }

 private:
  /// By its PCI address: its index depends on each process's CUDA_VISIBLE_DEVICES.
  template <class Ranks>
  static bool shares_its_gpu(const Ranks& node) {
    std::int64_t own = 0;
    for (const auto part : {cudaDevAttrPciDomainId, cudaDevAttrPciBusId, cudaDevAttrPciDeviceId}) {
      int number = 0;
      check(cudaDeviceGetAttribute(&number, part, Device::get().index()), "cudaDeviceGetAttribute");
      own = own * 256 + number;
    }
    std::vector<std::int64_t> all(static_cast<std::size_t>(node.size()));
    all[static_cast<std::size_t>(node.rank())] = own;
    node.sum(std::span(all));
    return std::count(all.begin(), all.end(), own) > 1;
  }

  ncclComm_t comm_ = nullptr;
};

}  // namespace hyperexpert::detail::cuda
