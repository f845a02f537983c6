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

std::vector<std::string> command(const Job& job) {
  if (!job.grouped) return {installation::worker()};
  if (job.external) return {installation::worker(), kGroupedFlag};
  // Port 0 lets the system pick, so that two runs on one machine do not collide.
  return {installation::python(),
          "-m",
          "torch.distributed.run",
          "--nnodes=1",
          fmt::format("--nproc-per-node={}", job.ranks),
          "--rdzv-backend=c10d",
          "--rdzv-endpoint=127.0.0.1:0",
          "--local-addr=127.0.0.1",
          "--monitor-interval=1",
          "--log-dir=" + job.scratch,
          "--no-python",
          installation::worker(),
          kGroupedFlag};
}

ProcessTree::Environment environment(const Job& job, int port, const std::string& token) {
  const bool remote = job.grouped && job.external;
  const char* host = remote ? std::getenv("MASTER_ADDR") : nullptr;
  ProcessTree::Environment changes = worker_environment(remote);
  changes[kAddressVariable] = fmt::format("{} {} {}", host ? host : "127.0.0.1", port, token);
  if (job.grouped && !remote && std::getenv("OMP_NUM_THREADS") == nullptr) {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    changes["OMP_NUM_THREADS"] = std::to_string(std::max(1, CPU_COUNT(&cores) / job.ranks));
  }
  return changes;
}

ProcessTree start(const Job& job, int port, const std::string& token, Nursery* nursery) {
  ProcessTree::Environment changes = environment(job, port, token);
  if (nursery == nullptr || (job.grouped && job.external) || !nursery->ready()) {
    return {command(job), changes};
  }
  if (job.grouped) changes[kStoreVariable] = job.scratch + "/store-" + token;
  return ProcessTree([&] { return nursery->fork(job.grouped ? job.ranks : 0, changes); });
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
        listener_(job.grouped && job.external),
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
      if (!running && quiet && workers_.empty()) {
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
