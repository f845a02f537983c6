#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/report/json.h"

namespace assay::bench {

// What a paired run takes turns with.
struct Against {
  std::string folder, commit;
  std::vector<std::string> candidates;

  bool has_build() const { return !folder.empty() || !commit.empty(); }
  bool is_given() const { return has_build() || !candidates.empty(); }
};

// What the user asked for. docs/commands.md describes each.
struct Options {
  bool times = true;  // `run`, and not `verify`.
  std::vector<std::string> names, cases, shapes, dtypes, replay;
  std::string inputs, model, originals;
  std::string catalog, goldens;  // Empty: assay's own, and the catalog's own.
  std::uint32_t seed = 0;        // Of the drawn cases.
  std::string size = "small", device = "auto";
  std::string backend;  // Empty: the device's own.
  int ranks = 1;
  bool share_gpu = false, compiled = false, peers = false;

  std::vector<std::string> candidates, imports;
  std::string failures;         // The folder for shrunk inputs. Empty: nothing is shrunk.
  std::int64_t memory_cap = 0;  // 0: the default.
  int max_failures = 0;         // 0: no limit.

  int processes = 1;
  int rounds = 7;     // The fewest.
  double budget = 0;  // Seconds of timing for one utility, within which rounds may be added.
  double timeout = 120;
  std::optional<double> deadline;
  Against against;
};

// The options as a report's `environment` has them, and back. A key that is missing there, or has
// another type, leaves the default.
Json describe(const Options& options);
Options options_of(const Json& environment);

// A sentence for each option that left part of the catalog out of a report's run. They hold none
// of its text.
std::vector<std::string> narrowing_of(const Json& environment);

// One `UTILITY=TARGET`.
struct Candidate {
  std::string option, utility, target;
  // "candidate:FILE:FUNCTION". FILE keeps its folders only where two would share a name otherwise.
  std::string name;
};

// In order. It accepts any text, since the options may come from a report.
std::vector<Candidate> candidates_of(const std::vector<std::string>& options);

// Throws InputError for a mistake in the candidates that shows without loading them.
void check_candidates(const Options& options);

}  // namespace assay::bench
