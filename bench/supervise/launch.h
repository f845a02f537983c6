#pragma once

#include <functional>
#include <optional>

#include "bench/supervise/job.h"
#include "bench/supervise/watchdog.h"

namespace assay::bench {

// This process's place under a torchrun that the user started, if there is one.
struct TorchrunPlace {
  int rank;
  int world;
};
std::optional<TorchrunPlace> torchrun_place();

// Under the user's torchrun, rank 0 supervises and every other rank turns into a worker.
[[noreturn]] void become_worker();

// Starts the job's workers and passes on their events, until they finish or one crashes or hangs.
// No process is left when it returns. Throws InputError if a worker refuses the job.
std::optional<Fault> launch(const Job& job,
                            const std::function<void(int rank, const Json& event)>& on_event);

}  // namespace assay::bench
