#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "bench/report/json.h"

// What the supervisor tells a worker. The worker answers in events, a line of JSON each:
//
//   hello    rank, pid, token    first of all
//   catalog  records             the answer to `list`
//   plan     environment, tasks (each a name and its rows), grouped (whether any case needs ranks)
//   begin    task, row, limit    a step starts: a contender's, or with no row the harness's own
//   beat     collectives, waiting
//   check    check, bits
//   measurement  measurement
//   done     task
//   refused  message             bad input: the run ends with exit code 2
//   broken   message             an error outside any contender, such as a lost peer
//   bye
namespace assay::bench {

// The environment variable that holds "HOST PORT TOKEN" for reaching the supervisor.
inline constexpr char kAddressVariable[] = "ASSAY_SUPERVISOR";

// `record` writes goldens for the world sizes from 1 to this.
inline constexpr int kLargestRecordedWorld = 4;

struct Job {
  std::string command;  // "run", "verify", "record" or "list"
  std::vector<std::string> names;
  std::vector<std::string> cases;
  std::vector<std::string> candidates;
  std::string device = "auto";
  std::string size = "small";
  std::string backend;  // Empty: the device's own.
  std::string originals;
  std::string goldens;
  std::string model;
  int ranks = 1;
  int rounds = 7;     // The fewest.
  double budget = 0;  // Seconds of timing for one workload, within which rounds may be added.
  double timeout = 120;
  bool share_gpu = false;
  bool compiled = false;
  bool check = false;

  // Set by the supervisor for each launch.
  bool grouped = false;   // Run the cases that need a process group, rather than the others.
  bool external = false;  // The user's own torchrun started the ranks.
  std::string scratch;
  std::set<std::string> finished;             // Tasks that an earlier launch completed.
  std::map<std::string, std::string> faults;  // Rows not to run again, each with what it did.
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Job, command, names, cases, candidates, device, size, backend,
                                   originals, goldens, model, ranks, rounds, budget, timeout, share_gpu,
                                   compiled, check, grouped, external, scratch, finished, faults)

}  // namespace assay::bench
