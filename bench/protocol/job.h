#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "bench/protocol/options.h"

// What the supervisor tells a worker. The worker answers in the events of events.h.
namespace assay::bench {

// Environment variables, for what a worker must know before it can be told: "HOST PORT TOKEN" of
// the supervisor, the file in which ranks meet, and a folder with another build's torch_assay.
inline constexpr char kAddressVariable[] = "ASSAY_SUPERVISOR";
inline constexpr char kStoreVariable[] = "ASSAY_STORE";
inline constexpr char kLibraryVariable[] = "ASSAY_LIBRARY";

// The argument that makes a worker a fork server. The descriptor of its socket follows.
inline constexpr char kForkServerFlag[] = "--fork-server";

// In the scratch folder: where a worker saves the input that it has shrunk.
inline constexpr char kShrunkFile[] = "shrunk.safetensors";

// `record` writes goldens for the world sizes from 1 to this.
inline constexpr int kLargestRecordedWorld = 4;

// With kTakeTurns, the worker makes one timed call for each row's id that it is then sent.
enum class Step : std::uint8_t {
  kList,
  kRecord,
  kCheckGoldens,
  kVerify,
  kRun,
  kShrink,
  kTakeTurns
};

// What earlier workers did, so that those after a crash carry on from there.
struct SoFar {
  std::set<std::string> finished;             // Tasks.
  std::map<std::string, std::string> faults;  // Rows not to run again, each with what it did.
  int failures = 0;                           // Of the candidate.
  bool is_wrong = false;                      // One of them was more than a near miss.
  std::string given_up;                       // Why its remaining cases are skipped.
  std::vector<std::string> trials;            // While shrinking: Problem::signature of each.
  std::string choices;                        // Those that make the input, in a described case.
  double shrink_seconds = 0;                  // The time that is left for more.
};

struct Job {
  Options options;
  Step step = Step::kRun;
  std::string scratch;
  bool external = false;  // The user's own torchrun started the ranks.
  bool grouped = false;   // Run the cases that need a process group, rather than the others.
  std::optional<Candidate> candidate;  // It runs alone.
  // The old side of a paired run has only the judged rows of workloads. It may have another
  // library, or take from `old_checkout` what the user's own `checkout` holds.
  bool is_baseline = false;
  std::string library, checkout, old_checkout;
  std::set<std::string> only;  // The ids of the rows to run. Empty: all.
  SoFar so_far;
  std::optional<double> ends_at;  // The deadline, on the supervisor's clock.

  int world() const { return grouped ? options.ranks : 1; }
  bool records() const { return step == Step::kRecord || step == Step::kCheckGoldens; }
};

}  // namespace assay::bench
