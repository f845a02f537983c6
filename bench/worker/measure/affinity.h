#pragma once

#include "bench/protocol/job.h"
#include "bench/worker/device.h"

// Which cores threads run on. A system that refuses any of this only gets noisier times.
namespace assay::bench {

// Keeps a CPU rank's threads from stalling each other or another rank's. Threads started later
// inherit this.
void pin_rank(const Job& job, int rank);

// While it exists, each of ATen's threads has its own share of the cores. Beside another busy
// process they would often land on one core, where each spins away its time slice while it waits
// for the other. Threads that start meanwhile get all cores. Only one may exist at a time.
class ThreadsApart {
 public:
  // Moves no thread unless the device is the CPU.
  explicit ThreadsApart(const Device& device);
  ThreadsApart(const ThreadsApart&) = delete;
  ThreadsApart& operator=(const ThreadsApart&) = delete;
  ~ThreadsApart();
};

// Lets whatever waits for those cores run now, so that a short call next has a whole time slice.
void yield_cores();

// The scheduler gives a core to another process at its tick, which would cost a short call many
// times its length. Returns when all threads have their cores, and the next tick is so far away.
void wait_for_room_between_ticks(double seconds);

}  // namespace assay::bench
