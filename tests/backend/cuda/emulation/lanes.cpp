// A block's threads, as coroutines. Each warp runs ahead as far as its barriers allow, and every
// other launch takes warps and lanes in reverse, so a missing barrier changes the result.

#include <cuda_runtime.h>
#include <ucontext.h>

#include <array>
#include <cstdint>

dim3 threadIdx, blockIdx, blockDim, gridDim;  // NOLINT(readability-identifier-naming)

namespace emulator {
namespace {

constexpr unsigned warp_size = 32;

enum class Stop : std::uint8_t { warp_barrier, block_barrier, end };

/// For __builtin_setjmp: swapcontext makes a system call. The functions that switch are `noipa`,
/// or their callers would keep values in the registers that they seem to leave alone.
using Registers = std::array<void*, 5>;

struct Lane {
  Registers registers;
  bool started;
  Stop stop;
  unsigned exchanges;
  std::array<unsigned long long, 2> offered;  // two, so that an exchange takes one barrier
};

std::array<Lane, 1024> lanes;
std::array<std::array<char, 128 * 1024 + 192>, lanes.size()> stacks;  // staggered for the cache
Registers scheduler;
unsigned current = 0;
const std::function<void()>* running = nullptr;

[[noreturn, gnu::noipa]] void jump(Registers& to) { __builtin_longjmp(to.data(), 1); }

[[gnu::noipa]] void stop_at(Stop stop) {
  lanes[current].stop = stop;
  if (__builtin_setjmp(lanes[current].registers.data()) == 0) jump(scheduler);
}

void lane_main() noexcept {
  for (;;) {
    (*running)();
    stop_at(Stop::end);
  }
}

[[gnu::noipa]] void start() {
  static ucontext_t context;
  lanes[current].started = true;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[current].data();
  context.uc_stack.ss_size = stacks[current].size();
  makecontext(&context, lane_main, 0);
  setcontext(&context);
}

[[gnu::noipa]] void resume(unsigned lane) {
  current = lane;
  threadIdx = dim3(lane % blockDim.x, lane / blockDim.x, 0);
  if (__builtin_setjmp(scheduler.data()) != 0) return;
  if (lanes[current].started) jump(lanes[current].registers);
  start();
}

Stop run_warp(unsigned first, bool reversed) {
  for (;;) {
    for (unsigned i = 0; i < warp_size; ++i) resume(first + (reversed ? warp_size - 1 - i : i));
    const Stop stop = lanes[first].stop;
    for (unsigned i = 0; i < warp_size; ++i) {
      if (lanes[first + i].stop != stop) violation("a warp's lanes disagree on a barrier");
    }
    if (stop != Stop::warp_barrier) return stop;
  }
}

void run_block(unsigned warps, bool reversed) {
  for (unsigned ended = 0; ended < warps;) {
    if (ended > 0) violation("a block's warps disagree on a barrier");
    for (unsigned i = 0; i < warps; ++i) {
      if (run_warp((reversed ? warps - 1 - i : i) * warp_size, reversed) == Stop::end) ++ended;
    }
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned width, unsigned height,
              const std::function<void()>& kernel) {
  static bool reversed = false;
  reversed = !reversed;
  if (width * height % warp_size != 0) violation("a block has a partial warp");
  running = &kernel;
  gridDim = dim3(blocks);
  blockDim = dim3(width, height);
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx = dim3(reversed ? blocks - 1 - block : block, 0, 0);
    run_block(width * height / warp_size, reversed);
  }
}

void warp_barrier() { stop_at(Stop::warp_barrier); }
void block_barrier() { stop_at(Stop::block_barrier); }

unsigned long long exchange(unsigned long long value, int lane_mask) {
  const unsigned slot = lanes[current].exchanges++ % 2;
  lanes[current].offered[slot] = value;
  warp_barrier();
  return lanes[current ^ static_cast<unsigned>(lane_mask)].offered[slot];
}

}  // namespace emulator
