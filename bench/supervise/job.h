#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "bench/report/json.h"

// What the supervisor tells a worker. The worker answers in events, a line of JSON each:
//
//   hello    rank, pid, token    first of all
//   catalog  records             the answer to `list`
//   plan     environment, tasks (each a name and its rows), grouped (the rows that need ranks)
//   begin    task, row, limit    a step starts: a contender's, or with no row the harness's own
//   beat     collectives, waiting
//   loading, loaded              around the import of a candidate
//   check    check, bits
//   timing                       a candidate has passed every check so far, and is timed next
//   measurement  measurement
//   done     task
//   trial    reason              while shrinking: how one more input failed, or "" if it did not
//   shrunk   note, saved, alone  the end of shrinking; `alone` is whether the case failed by itself
//   refused  message             bad input: the run ends with exit code 2
//   broken   message             an error outside any contender, such as a lost peer
//   bye
namespace assay::bench {

// The environment variable that holds "HOST PORT TOKEN" for reaching the supervisor.
inline constexpr char kAddressVariable[] = "ASSAY_SUPERVISOR";

// For a forked rank, the environment variable that names the file through which the ranks meet.
inline constexpr char kStoreVariable[] = "ASSAY_STORE";

// In the scratch folder: where a worker saves the input that it has shrunk.
inline constexpr char kShrunkFile[] = "shrunk.safetensors";

// Why a candidate's cases are skipped once it has reached `max_failures`.
inline constexpr char kFailedEnough[] = "the candidate had reached --max-failures";

// `record` writes goldens for the world sizes from 1 to this.
inline constexpr int kLargestRecordedWorld = 4;

struct Job {
  std::string command;  // "run", "verify", "record", "list", or the supervisor's own "shrink"
  std::vector<std::string> names;
  std::vector<std::string> cases;
  std::vector<std::string> candidates;
  std::vector<std::string> imports;
  std::vector<std::string> shapes;
  std::vector<std::string> dtypes;
  std::string inputs;
  std::string replay;
  std::string failures;         // The folder for shrunk inputs. Empty: nothing is shrunk.
  std::int64_t memory_cap = 0;  // Resident bytes for each process of a candidate. 0: the default.
  int max_failures = 0;         // After so many, a candidate's other cases are skipped. 0: never.
  std::string device = "auto";
  std::string size = "small";
  std::string backend;  // Empty: the device's own.
  std::string originals;
  std::string goldens;
  std::string model;
  int ranks = 1;
  int processes = 1;  // That time each workload, one after another.
  int rounds = 7;     // The fewest.
  double budget = 0;  // Seconds of timing for one utility, within which rounds may be added.
  double timeout = 120;
  std::optional<double> deadline;  // Seconds for the whole run.
  bool share_gpu = false;
  bool compiled = false;
  bool peers = false;
  bool check = false;

  double started = 0;  // On the supervisor's clock. Workers are not told.

  // Set by the supervisor for each launch.
  bool grouped = false;   // Run the cases that need a process group, rather than the others.
  bool external = false;  // The user's own torchrun started the ranks.
  std::string scratch;
  // After the first process: by Row::work, the contenders that it timed. No others run.
  std::map<std::string, std::set<std::string>> again;
  std::set<std::string> finished;             // Tasks that an earlier launch completed.
  std::map<std::string, std::string> faults;  // Rows not to run again, each with what it did.
  std::optional<std::size_t> candidate;       // The one of `candidates` that runs, and runs alone.
  std::string given_up;                       // Why that candidate's remaining cases are skipped.
  std::vector<std::string> trials;            // What earlier launches found while shrinking.
  double shrink_seconds = 0;                  // The time that is left for more trials.
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Job, command, names, cases, candidates, imports, shapes, dtypes,
                                   inputs, replay, failures, memory_cap, max_failures, candidate,
                                   given_up, trials, shrink_seconds, device, size, backend,
                                   originals, goldens, model, ranks, rounds, budget, timeout,
                                   share_gpu, compiled, peers, check, grouped, external, scratch,
                                   finished, faults, processes, again, deadline)

}  // namespace assay::bench
