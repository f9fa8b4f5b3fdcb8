// Streams, events and copies. A stream is a queue that runs when somebody needs its results.
// NOLINTBEGIN(readability-identifier-naming): CUDA's names

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <iterator>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

struct CUstream_st {
  std::deque<std::function<void()>> queue;
  std::size_t done = 0;

  std::size_t end() const { return done + queue.size(); }

  void run_to(std::size_t position) {
    for (; done < position; ++done) {
      queue.front()();
      queue.pop_front();
    }
  }
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  std::size_t position = 0;
};

struct CUmemPoolHandle_st {};

namespace {

constexpr int device_count = 2;

struct State {
  std::recursive_mutex mutex;
  std::map<const void*, std::size_t> pinned;
};

State& state() {
  static State& immortal = *new State;
  return immortal;
}

using emulator::lock;

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t failure(cudaError_t status) { return last_error = status; }

void run(cudaStream_t stream, std::size_t position) {
  emulator::open_memory(true);
  stream->run_to(position);
  emulator::open_memory(false);
}

cudaError_t wait(cudaStream_t stream, std::size_t position) {
  if (stream != nullptr && stream->done < position) {
    ++emulator::counts.waits;
    run(stream, position);
  }
  return cudaSuccess;
}

bool is_pinned(const void* data) {
  const auto after = state().pinned.upper_bound(data);
  if (after == state().pinned.begin()) return false;
  const auto [start, bytes] = *std::prev(after);
  return data < static_cast<const char*>(start) + bytes;
}

}  // namespace

std::unique_lock<std::recursive_mutex> emulator::lock() { return std::unique_lock(state().mutex); }

void emulator::violation(const char* what) {
  std::fprintf(stderr, "emulated GPU: %s\n", what);
  std::_Exit(EXIT_FAILURE);
}

void emulator::enqueue(cudaStream_t stream, std::function<void()> work) {
  constexpr std::size_t longest_queue = 10000;
  const auto held = lock();
  if (stream == nullptr) violation("work went to the default stream");
  if (stream->queue.size() == longest_queue) run(stream, stream->end());
  stream->queue.push_back(std::move(work));
}

cudaError_t emulator::launch(const cudaLaunchConfig_t& config, std::function<void()> kernel) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (grid.x == 0 || grid.x >> 31 != 0 || block.x * block.y == 0 || block.x * block.y > 1024) {
    return failure(cudaErrorInvalidValue);
  }
  ++counts.launches;
  enqueue(config.stream,
          [=, kernel = std::move(kernel)] { run_grid(grid.x, block.x, block.y, kernel); });
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorString(cudaError_t /*status*/) { return "invalid argument"; }

cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && std::string_view(visible) == "-1") return failure(cudaErrorNoDevice);
  *count = device_count;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  *index = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= device_count) return failure(cudaErrorInvalidValue);
  current_device = index;
  return cudaSuccess;
}

/// One multiprocessor, so that small tests already have more blocks than a grid takes.
static bool has_pools() { return std::getenv("HX_EMULATE_NO_POOLS") == nullptr; }

cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int /*index*/) {
  *value = attribute != cudaDevAttrMemoryPoolsSupported || has_pools() ? 1 : 0;
  if (attribute == cudaDevAttrPciBusId) *value = emulator::pci_bus;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = *total = emulator::memory_bytes;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  cudaStreamSynchronize(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto held = lock();
  return wait(stream, stream->end());
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  emulator::enqueue(stream, [recorded = *event] {
    if (recorded.stream != nullptr) recorded.stream->run_to(recorded.position);
  });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto held = lock();
  *event = {stream, stream->end()};
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto held = lock();
  return wait(event->stream, event->position);
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* /*properties*/) {
  if (!has_pools()) return failure(cudaErrorInvalidValue);
  *pool = new CUmemPoolHandle_st;
  return cudaSuccess;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) {
  delete pool;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, int /*attribute*/, void* /*value*/) {
  return cudaSuccess;
}

static std::atomic<long> queued_frees;

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t /*pool*/, std::size_t bytes_to_keep) {
  if (bytes_to_keep == 0 && queued_frees == 0) emulator::pool_is_fragmented = false;
  return cudaSuccess;
}

/// Gives the memory its extent at once, as these two calls are in no stream's order.
static void fence_now(void* data, std::size_t bytes, std::size_t extent) {
  emulator::open_memory(true);
  emulator::fence(data, bytes, extent);
  emulator::open_memory(false);
}

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  const auto held = lock();
  *data = emulator::reserve(bytes);
  if (*data == nullptr) return failure(cudaErrorMemoryAllocation);
  ++emulator::counts.allocations;
  fence_now(*data, bytes, bytes + 256);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  const auto held = lock();
  fence_now(data, 0, emulator::unreserve(data));
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, std::size_t bytes, cudaMemPool_t /*pool*/,
                                    cudaStream_t stream) {
  const auto held = lock();
  void* reserved = *data =
      emulator::pool_is_fragmented ? nullptr : emulator::reserve(bytes, stream);
  if (reserved == nullptr) return failure(cudaErrorMemoryAllocation);
  ++emulator::counts.allocations;
  emulator::enqueue(stream, [=] { emulator::fence(reserved, bytes, bytes + 256); });
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const auto held = lock();
  const std::size_t extent = emulator::unreserve(data, stream);
  ++queued_frees;
  emulator::enqueue(stream, [=] {
    emulator::fence(data, 0, extent);
    emulator::finish_free(stream);
    --queued_frees;
  });
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  const auto held = lock();
  ++emulator::counts.allocations;
  *data = std::malloc(bytes);
  state().pinned[*data] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  const auto held = lock();
  state().pinned.erase(data);
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  emulator::enqueue(stream, [=] {
    emulator::require_device_memory(to, bytes);
    std::memset(to, value, bytes);
  });
  return cudaSuccess;
}

/// AddressSanitizer's memcpy refuses ranges that overlap, as CUDA may.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const auto held = lock();
  emulator::enqueue(stream, [=] {
    if (kind != cudaMemcpyHostToDevice) emulator::require_device_memory(from, bytes);
    if (kind != cudaMemcpyDeviceToHost) emulator::require_device_memory(to, bytes);
    std::memcpy(to, from, bytes);
  });
  if (kind == cudaMemcpyDeviceToHost) emulator::counts.downloaded_bytes += static_cast<long>(bytes);
  if (kind == cudaMemcpyHostToDevice) emulator::counts.uploaded_bytes += static_cast<long>(bytes);
  const bool pageable = (kind == cudaMemcpyHostToDevice && !is_pinned(from)) ||
                        (kind == cudaMemcpyDeviceToHost && !is_pinned(to));
  return pageable ? wait(stream, stream->end()) : cudaSuccess;
}

// NOLINTEND(readability-identifier-naming)
