#include "bench/supervise/launch.h"

#include <fmt/format.h>
#include <poll.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <list>
#include <random>
#include <system_error>

#include "bench/cli/exit.h"
#include "bench/supervise/installation.h"
#include "bench/supervise/memory.h"
#include "bench/supervise/process.h"
#include "bench/supervise/socket.h"

namespace assay::bench {
namespace {

constexpr char kGroupedFlag[] = "--grouped";

// Whether the user's torchrun has ranks on other machines. It says how many are on this one.
bool spans_machines(const Job& job) {
  const char* here = std::getenv("LOCAL_WORLD_SIZE");
  return job.grouped && job.external && (here == nullptr || here != std::to_string(job.ranks));
}

// What torchrun would tell all ranks. It is not used, because its store listens on every interface
// and lets anyone in. These ranks meet in a private file, and nobody listens at MASTER_ADDR.
ProcessTree::Environment group_environment(const Job& job, const std::string& token) {
  ProcessTree::Environment changes{{kStoreVariable, job.scratch + "/store-" + token},
                                   {"WORLD_SIZE", std::to_string(job.ranks)},
                                   {"LOCAL_WORLD_SIZE", std::to_string(job.ranks)},
                                   {"MASTER_ADDR", "127.0.0.1"},
                                   {"MASTER_PORT", "0"},
                                   {"GLOO_SOCKET_IFNAME", "lo"},
                                   {"NCCL_SOCKET_IFNAME", "lo"}};
  if (std::getenv("OMP_NUM_THREADS") == nullptr) {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    changes["OMP_NUM_THREADS"] = std::to_string(std::max(1, CPU_COUNT(&cores) / job.ranks));
  }
  return changes;
}

ProcessTree start(const Job& job, int port, const std::string& token, Nursery* nursery) {
  const bool users_ranks = job.grouped && job.external, own_ranks = job.grouped && !job.external;
  const char* host = spans_machines(job) ? std::getenv("MASTER_ADDR") : nullptr;
  ProcessTree::Environment changes;
  if (own_ranks) changes = group_environment(job, token);
  changes.merge(worker_environment(users_ranks));  // It keeps what is there.
  changes[kAddressVariable] = fmt::format("{} {} {}", host ? host : "127.0.0.1", port, token);
  if (nursery != nullptr && !users_ranks && nursery->ready()) {
    return ProcessTree([&] { return nursery->fork(own_ranks ? job.ranks : 0, changes); });
  }

  std::vector<std::string> command{installation::worker()};
  if (job.grouped) command.emplace_back(kGroupedFlag);
  std::vector<ProcessTree::Environment> each(own_ranks ? job.ranks : 1, changes);
  for (int rank = 0; own_ranks && rank < job.ranks; ++rank) {
    each[rank]["RANK"] = each[rank]["LOCAL_RANK"] = std::to_string(rank);
  }
  return {command, each};
}

struct Worker {
  explicit Worker(int descriptor) : connection(descriptor) {}
  Connection connection;
  int rank = -1;  // Until it has shown the token.
};

std::string new_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

class Launch {
 public:
  Launch(const Job& job, const OnEvent& on_event, Nursery* nursery)
      : job_(job),
        on_event_(on_event),
        listener_(spans_machines(job)),
        processes_(start(job, listener_.port(), token_, nursery)),
        watchdog_(job.grouped ? job.ranks : 1, job.timeout, now()) {}

  std::optional<Fault> run(const std::function<bool()>& enough) {
    while (!watchdog_.finished()) {
      const bool running = processes_.running();
      const bool quiet = !serve();
      if (auto fault = find_fault()) {
        processes_.stop();
        // A process id means nothing on another machine.
        const auto ending = processes_.ending(pids_[fault->rank]);
        if (!fault->hang && ending && !(job_.grouped && job_.external))
          fault->reason += ": " + *ending;
        return fault;
      }
      throw_if_interrupted();
      if (enough && enough()) return Fault{.stopped = true};
      // The ranks that did start would wait for ever for one that ended before its hello.
      const bool incomplete = job_.grouped && std::ssize(pids_) < job_.ranks;
      if (!running && quiet && (workers_.empty() || incomplete)) {
        return Fault{.reason =
                         "the workers could not start: " + processes_.first_ending().value_or("")};
      }
    }
    // Workers run their exit handlers before they close their connections.
    for (const double deadline = now() + 5; !workers_.empty() && now() < deadline;) serve();
    return std::nullopt;
  }

 private:
  std::optional<Fault> find_fault() const {
    if (auto fault = watchdog_.fault(now()); fault || !job_.candidate) return fault;
    for (const auto& [rank, pid] : pids_) {
      if (resident_bytes(pid) <= memory_cap_) continue;
      return watchdog_.blame(rank, true,
                             fmt::format("went over the memory cap of {} MiB", memory_cap_ >> 20));
    }
    return std::nullopt;
  }

  // Waits a moment for events and handles them. False if there were none.
  bool serve() {
    std::vector<pollfd> sockets{{listener_.descriptor(), POLLIN, 0}};
    for (const Worker& worker : workers_) {
      sockets.push_back({worker.connection.descriptor(), POLLIN, 0});
    }
    if (poll(sockets.data(), sockets.size(), job_.candidate ? 50 : 100) <= 0) return false;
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
  bool read(Worker& worker) {
    if (!worker.connection.receive()) return false;
    while (const auto event = worker.connection.next()) {
      if (!event->is_object()) return false;
      if (worker.rank < 0) {
        if (!event->contains("token") || event->at("token") != token_) return false;
        worker.rank = event->at("rank");
        pids_[worker.rank] = event->at("pid");
        worker.connection.send(job_);
      }
      if (event->at("event") == "refused")
        throw InputError(event->at("message").get<std::string>());
      watchdog_.heard(worker.rank, *event, now());
      on_event_(worker.rank, *event);
    }
    return true;
  }

  const Job& job_;
  const OnEvent& on_event_;
  const std::int64_t memory_cap_ = memory_cap(job_);
  const std::string token_ = new_token();
  Listener listener_;
  std::list<Worker> workers_;
  ProcessTree processes_;
  Watchdog watchdog_;
  std::map<int, pid_t> pids_;
};

}  // namespace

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
  for (const char* name : {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR",
                           "MASTER_PORT", "TORCHELASTIC_RUN_ID", kStoreVariable}) {
    changes[name] = std::nullopt;
  }
  return changes;
}

void become_worker() {
  const std::string worker = installation::worker();
  execl(worker.c_str(), worker.c_str(), kGroupedFlag, nullptr);
  throw std::system_error(errno, std::generic_category(), "cannot run " + worker);
}

std::optional<Fault> launch(const Job& job, const OnEvent& on_event, Nursery* nursery,
                            const std::function<bool()>& enough) {
  return Launch(job, on_event, nursery).run(enough);
}

bool deadline_has_passed(const Job& job) {
  return job.deadline && now() > job.started + *job.deadline;
}

}  // namespace assay::bench
