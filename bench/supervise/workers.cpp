#include "bench/supervise/workers.h"

#include <fmt/format.h>
#include <poll.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <system_error>

#include "bench/protocol/installation.h"
#include "bench/report/exit.h"
#include "bench/supervise/process.h"

namespace assay::bench {
namespace {

constexpr char kGroupedFlag[] = "--grouped";

// Whether the user's torchrun has ranks on other machines. It says how many are on this one.
bool spans_machines(const Job& job) {
  const char* here = std::getenv("LOCAL_WORLD_SIZE");
  return job.grouped && job.external && (here == nullptr || here != std::to_string(job.world()));
}

// What torchrun would tell all ranks. It is not used, because its store listens on every interface
// and lets anyone in. These ranks meet in a private file, and nobody listens at MASTER_ADDR.
ProcessTree::Environment group_environment(const Job& job, const std::string& token) {
  ProcessTree::Environment changes{{kStoreVariable, job.scratch + "/store-" + token},
                                   {"WORLD_SIZE", std::to_string(job.world())},
                                   {"LOCAL_WORLD_SIZE", std::to_string(job.world())},
                                   {"MASTER_ADDR", "127.0.0.1"},
                                   {"MASTER_PORT", "0"},
                                   {"GLOO_SOCKET_IFNAME", "lo"},
                                   {"NCCL_SOCKET_IFNAME", "lo"}};
  if (std::getenv("OMP_NUM_THREADS") == nullptr) {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    changes["OMP_NUM_THREADS"] = std::to_string(std::max(1, CPU_COUNT(&cores) / job.world()));
  }
  return changes;
}

ProcessTree start(const Job& job, int port, const std::string& token, ForkServer* forks) {
  const bool users_ranks = job.grouped && job.external, own_ranks = job.grouped && !job.external;
  const char* host = spans_machines(job) ? std::getenv("MASTER_ADDR") : nullptr;
  ProcessTree::Environment changes;
  if (own_ranks) changes = group_environment(job, token);
  if (!job.library.empty()) changes[kLibraryVariable] = job.library;
  changes.merge(worker_environment(users_ranks));  // It keeps what is there.
  changes[kAddressVariable] = fmt::format("{} {} {}", host ? host : "127.0.0.1", port, token);
  if (forks != nullptr && !users_ranks && forks->ready()) {
    return ProcessTree([&] { return forks->fork(own_ranks ? job.world() : 0, changes); });
  }

  const auto command =
      job.grouped ? installation::worker({kGroupedFlag}) : installation::worker({});
  std::vector<ProcessTree::Environment> each(own_ranks ? job.world() : 1, for_new_program(changes));
  for (int rank = 0; own_ranks && rank < job.world(); ++rank) {
    each[rank]["RANK"] = each[rank]["LOCAL_RANK"] = std::to_string(rank);
  }
  return {command, each};
}

std::string new_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

}  // namespace

Workers::Workers(Job job, OnEvent on_event, ForkServer* forks)
    : job_(std::move(job)),
      on_event_(std::move(on_event)),
      memory_cap_(job_.options.memory_cap > 0 ? job_.options.memory_cap
                                              : available_bytes() / 4 * 3 / job_.world()),
      token_(new_token()),
      listener_(spans_machines(job_)),
      processes_(start(job_, listener_.port(), token_, forks)),
      watchdog_(job_.world(), job_.options.timeout, now()) {}

std::optional<Fault> Workers::serve(int milliseconds) {
  const bool running = processes_.running();
  const bool quiet = !listen(milliseconds);
  if (auto fault = find_fault()) {
    processes_.stop();
    // A process id means nothing on another machine.
    const auto ending = processes_.ending(pids_[fault->rank]);
    if (ending && watchdog_.has_lost(fault->rank) && !(job_.grouped && job_.external)) {
      fault->problem.subject = *ending;
      fault->problem.text += ": " + *ending;
    }
    return fault;
  }
  throw_if_interrupted();
  // The ranks that did start would wait for ever for one that ended before its hello.
  const bool incomplete = job_.grouped && std::ssize(pids_) < job_.world();
  if (running || !quiet || !(workers_.empty() || incomplete)) return std::nullopt;
  return Fault{
      {Kind::kHarness, "the workers could not start: " + processes_.first_ending().value_or("")}};
}

std::optional<Fault> Workers::finish(const std::function<bool()>& enough) {
  while (!watchdog_.finished()) {
    if (auto fault = serve()) return fault;
    if (enough && enough()) return Fault();
  }
  // Workers run their exit handlers before they close their connections.
  for (const double deadline = now() + 5; !workers_.empty() && now() < deadline;) listen(100);
  return std::nullopt;
}

void Workers::ask(const Json& message) {
  asked_ = message;
  for (const Worker& worker : workers_) {
    if (worker.rank >= 0) worker.connection.send(message);
  }
  watchdog_.restart(now());
  processes_.resume();
}

// The cap is on resident memory, since CUDA reserves far more addresses than it uses.
std::optional<Fault> Workers::find_fault() const {
  if (auto fault = watchdog_.fault(now()); fault || !job_.candidate) return fault;
  for (const auto& [rank, pid] : pids_) {
    if (resident_bytes(pid) <= memory_cap_) continue;
    return watchdog_.blame(rank, Kind::kMemoryCap,
                           fmt::format("went over the memory cap of {} MiB", memory_cap_ >> 20));
  }
  return std::nullopt;
}

// False if nothing came.
bool Workers::listen(int milliseconds) {
  std::vector<pollfd> sockets{{listener_.descriptor(), POLLIN, 0}};
  for (const Worker& worker : workers_) {
    sockets.push_back({worker.connection.descriptor(), POLLIN, 0});
  }
  if (poll(sockets.data(), sockets.size(), milliseconds) <= 0) return false;
  auto socket = sockets.begin();
  workers_.remove_if([&](Worker& worker) {
    if ((++socket)->revents == 0 || read(worker)) return false;
    if (worker.rank >= 0) watchdog_.lost(worker.rank);
    return true;
  });
  if (sockets[0].revents != 0) workers_.emplace_back(listener_.accept());
  return true;
}

// False if the connection is over.
bool Workers::read(Worker& worker) {
  if (!worker.connection.receive()) return false;
  while (const auto message = worker.connection.next()) {
    const std::optional<event::Event> event = event::decode(*message);
    if (!event) return false;
    if (worker.rank < 0) {
      const auto* hello = std::get_if<event::Hello>(&*event);
      if (hello == nullptr || hello->token != token_) return false;
      worker.rank = hello->rank;
      pids_[worker.rank] = hello->pid;
      worker.connection.send(event::encode(job_));
      if (!asked_.is_null()) worker.connection.send(asked_);
    }
    if (const auto* refused = std::get_if<event::Refused>(&*event))
      throw InputError(refused->message);
    watchdog_.heard(worker.rank, *event, now());
    on_event_(worker.rank, *event);
  }
  return true;
}

std::optional<TorchrunPlace> torchrun_place() {
  const char* rank = std::getenv("RANK");
  const char* world = std::getenv("WORLD_SIZE");
  if (!rank || !world || !std::getenv("TORCHELASTIC_RUN_ID")) return std::nullopt;
  return TorchrunPlace{std::stoi(rank), std::stoi(world)};
}

ProcessTree::Environment worker_environment(bool of_users_torchrun) {
  ProcessTree::Environment changes;
  // The originals warn about many of the inputs that they get wrong.
  if (std::getenv("PYTHONWARNINGS") == nullptr) changes["PYTHONWARNINGS"] = "ignore";
  if (of_users_torchrun) return changes;
  // Libraries take these to mean that there are other ranks.
  for (const char* name :
       {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
        "TORCHELASTIC_RUN_ID", kStoreVariable, kLibraryVariable}) {
    changes[name] = std::nullopt;
  }
  return changes;
}

ProcessTree::Environment for_new_program(ProcessTree::Environment changes) {
  for (const auto& [name, value] : installation::worker_variables()) changes[name] = value;
  return changes;
}

void become_worker() { execute(installation::worker({kGroupedFlag}), for_new_program({})); }

}  // namespace assay::bench
