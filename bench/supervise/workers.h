#pragma once

#include <functional>
#include <list>
#include <optional>

#include "bench/supervise/fork_server.h"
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

// Adds those that a worker needs unless it is forked.
ProcessTree::Environment for_new_program(ProcessTree::Environment changes);

using OnEvent = std::function<void(int rank, const event::Event& event)>;

// A job's live workers: a lone one, or one a rank. They are forked if there is a server that is
// ready, and are new programs otherwise. No process outlives this object.
class Workers {
 public:
  Workers(Job job, OnEvent on_event, ForkServer* forks = nullptr);

  // Waits a moment for events, and passes them on. After a fault the workers are gone. Throws
  // InputError if one refuses the job.
  std::optional<Fault> serve(int milliseconds = 50);
  // Serves until they finish, one crashes or hangs, or `enough` says so.
  std::optional<Fault> finish(const std::function<bool()>& enough = nullptr);

  // Sends each the message, now or when it has started, and ends a pause.
  void ask(const Json& message);
  void pause() const { processes_.pause(); }

 private:
  struct Worker {
    explicit Worker(int descriptor) : connection(descriptor) {}
    Connection connection;
    int rank = -1;  // Until it has shown the token.
  };

  std::optional<Fault> find_fault() const;
  bool listen(int milliseconds);
  bool read(Worker& worker);

  const Job job_;
  const OnEvent on_event_;
  const std::int64_t memory_cap_;
  const std::string token_;
  Listener listener_;
  std::list<Worker> workers_;
  ProcessTree processes_;
  Watchdog watchdog_;
  std::map<int, pid_t> pids_;
  Json asked_;
};

inline bool deadline_has_passed(const Job& job) { return job.ends_at && now() > *job.ends_at; }

}  // namespace assay::bench
