#pragma once

#include <sched.h>

#include "bench/protocol/job.h"

// Which cores threads run on. A system that refuses any of this only gets noisier times.
namespace assay::bench {

// Keeps a CPU rank's threads from stalling each other or another rank's. Threads started later
// inherit this.
void pin_rank(const Job& job, int rank);

// Gives each of ATen's threads its own share of the cores. Beside another busy process they would
// often land on one core, where each spins away its time slice while it waits for the other. The
// calling thread gets all cores back at the end, since the threads that it starts inherit them.
class ThreadsApart {
 public:
  ThreadsApart();
  ThreadsApart(const ThreadsApart&) = delete;
  ThreadsApart& operator=(const ThreadsApart&) = delete;
  ~ThreadsApart() { sched_setaffinity(0, sizeof all_, &all_); }

 private:
  cpu_set_t all_{};
};

// Lets whatever waits for those cores run now, so that a short call next has a whole time slice.
void yield_cores();

}  // namespace assay::bench
