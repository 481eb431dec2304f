// Runs a kernel's threads on one core. They are coroutines, which return when they must wait.
#include <algorithm>
#include <memory>
#include <vector>

#include "state.h"

constexpr uint32_t WARP = 32;
constexpr size_t SHARED_BYTES = 384 << 10;

// Runs the lanes in turn from one shuffle to the next, until each has ended or is at a barrier.
// Returns whether any is at one.
static bool run_warp(Launch* launch, Body body, Thread* first, Thread* end) {
  bool at_barrier = false, at_shuffle = true;
  for (uint32_t waking = AT_BARRIER; at_shuffle; waking = AT_SHUFFLE) {
    at_shuffle = false;
    for (Thread* thread = first; thread < end; ++thread) {
      if (thread->state != waking) continue;
      if (waking == AT_BARRIER) thread->shuffles = 0;
      thread->state = body(launch, thread);
      at_shuffle |= thread->state == AT_SHUFFLE;
      at_barrier |= thread->state == AT_BARRIER;
    }
  }
  return at_barrier;
}

// Runs the warps in turn from one barrier to the next.
static void run_block(Launch* launch, Body body, std::vector<Thread>& threads) {
  for (Thread& thread : threads) {
    thread.resume = 0;
    thread.state = AT_BARRIER;
  }
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (size_t first = 0; first < threads.size(); first += WARP) {
      size_t end = std::min(first + WARP, threads.size());
      waiting |= run_warp(launch, body, threads.data() + first, threads.data() + end);
    }
  }
}

void run_grid(Launch* launch, const KernelEntry& kernel) {
  auto [width, height, depth] = launch->block;
  uint32_t count = width * height * depth, block[3], lanes[2][WARP] = {};
  std::vector<char> registers(count * kernel.register_bytes);
  std::unique_ptr<char[]> shared(new char[SHARED_BYTES]);
  std::vector<Thread> threads(count);
  for (uint32_t i = 0; i < count; ++i) {
    threads[i] = {.tid = {i % width, i / width % height, i / width / height},
                  .block = block,
                  .lane = i % WARP,
                  .lanes = lanes,
                  .shared = shared.get(),
                  .registers = registers.data() + i * kernel.register_bytes};
  }
  for (block[2] = 0; block[2] < launch->grid[2]; ++block[2]) {
    for (block[1] = 0; block[1] < launch->grid[1]; ++block[1]) {
      for (block[0] = 0; block[0] < launch->grid[0]; ++block[0]) {
        if (kernel.register_bytes) {
          run_block(launch, kernel.body, threads);
        } else {  // No thread waits, so each runs to its end.
          for (Thread& thread : threads) kernel.body(launch, &thread);
        }
      }
    }
  }
}
