#include "emulator.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <span>
#include <utility>
#include <vector>

#include "cuda_runtime.h"
#include "fibre.h"

namespace assay::emulator {
namespace {

enum class State : uint8_t { kReady, kAtWarp, kAtBlock, kReturned };

struct Thread {
  Fibre* fibre = nullptr;
  State state = State::kReady;
  int line = 0;
  uint64_t value = 0;
  unsigned index = 0;
  Thread* next = nullptr;  // The lane of its warp that runs after it, or the scheduler.
};

Schedule schedule;
const std::function<void()>* kernel = nullptr;
Thread* current = nullptr;

[[noreturn]] void fail(const char* what, int line) {
  std::fprintf(stderr, "emulator: %s (line %d, block %u)\n", what, line, blockIdx.x);
  std::abort();
}

unsigned in_order(unsigned turn, unsigned count) {
  return schedule.order == Order::kAscending ? turn : count - 1 - turn;
}

// Lanes switch straight to each other, which takes half as many switches as going by the scheduler.
void switch_to(Thread& next) {
  threadIdx.x = next.index;
  std::exchange(current, &next)->fibre->switch_to(*next.fibre);
}

void wait(State state, int line) {
  current->state = state;
  current->line = line;
  switch_to(*current->next);
}

// Fibres outlive a launch, since making one costs system calls.
Fibre& fibre(unsigned index) {
  static std::deque<Fibre> fibres;
  while (fibres.size() <= index) {
    fibres.emplace_back([] {
      for (;;) {
        (*kernel)();
        wait(State::kReturned, 0);
      }
    });
  }
  return fibres[index];
}

// Lets `threads` go on if they have all met at `state`. Returns false if none of them has.
bool release(std::span<Thread> threads, State state, const char* complaint) {
  const auto waiting = std::ranges::find(threads, state, &Thread::state);
  if (waiting == threads.end()) return false;
  const int line = waiting->line;
  for (Thread& thread : threads) {
    if (thread.state != state || thread.line != line) fail(complaint, line);
    thread.state = State::kReady;
  }
  return true;
}

void run_warp(std::span<Thread> block, unsigned first) {
  const auto warp = block.subspan(first, std::min<size_t>(kLanes, block.size() - first));
  Thread* leader = current;
  for (unsigned turn = warp.size(); turn-- > 0;) {
    Thread& lane = warp[in_order(turn, warp.size())];
    lane.next = std::exchange(leader, &lane);
  }
  do {
    switch_to(*leader);
    std::ranges::transform(warp, exchanged.begin(), &Thread::value);
  } while (release(warp, State::kAtWarp, "not every lane reached a warp operation"));
}

void run_block(std::span<Thread> block) {
  const unsigned warps = (block.size() + kLanes - 1) / kLanes;
  do {
    for (unsigned turn = 0; turn < warps; ++turn) run_warp(block, in_order(turn, warps) * kLanes);
  } while (release(block, State::kAtBlock, "not every thread reached a barrier"));
}

}  // namespace

ScopedSchedule::ScopedSchedule(Schedule next) : previous_(std::exchange(schedule, next)) {}

ScopedSchedule::~ScopedSchedule() { schedule = previous_; }

Meter::Meter(const void* array, int64_t bytes)
    : begin_(reinterpret_cast<uintptr_t>(array)), bytes_(bytes) {
  meter = this;
}

Meter::~Meter() { meter = nullptr; }

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& thread) {
  if (meter != nullptr) {
    ++meter->launches;
    meter->most_blocks = std::max(meter->most_blocks, blocks);
  }
  grid_watcher(true);
  kernel = &thread;
  gridDim = dim3(blocks);
  blockDim = dim3(threads);
  std::vector<Thread> block(threads);
  for (unsigned index = 0; index < threads; ++index)
    block[index] = {.fibre = &fibre(index), .index = index};
  Fibre own;
  Thread scheduler{&own};
  current = &scheduler;
  for (unsigned turn = 0; turn < std::min(blocks, schedule.max_blocks); ++turn) {
    blockIdx.x = in_order(turn, blocks);
    run_block(block);
  }
  kernel = nullptr;
  current = nullptr;
  grid_watcher(false);
}

void meet_block(int line) { wait(State::kAtBlock, line); }

void meet_warp(unsigned mask, uint64_t value, int line) {
  if (mask != ~0U || blockDim.x % kLanes != 0) fail("only whole warps are emulated", line);
  current->value = value;
  wait(State::kAtWarp, line);
}

}  // namespace assay::emulator
