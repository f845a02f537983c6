#pragma once

#include <functional>
#include <optional>

#include "bench/supervise/job.h"
#include "bench/supervise/nursery.h"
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

// The changes to this program's environment that every worker gets.
ProcessTree::Environment worker_environment(bool of_users_torchrun);

using OnEvent = std::function<void(int rank, const Json& event)>;

// Starts the job's workers and passes on their events, until they finish or one crashes or hangs.
// They are also stopped once `enough` says so. No process is left when it returns. Throws
// InputError if a worker refuses the job.
// The workers are forked if there is a nursery that is ready, and are new programs otherwise.
std::optional<Fault> launch(const Job& job, const OnEvent& on_event, Nursery* nursery = nullptr,
                            const std::function<bool()>& enough = nullptr);

bool deadline_has_passed(const Job& job);

}  // namespace assay::bench
