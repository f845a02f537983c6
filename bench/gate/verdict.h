#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/report/report.h"
#include "bench/statistics/decision.h"

// What the gate concludes. reports/verdict.schema.json describes each field.
namespace assay::bench::gate {

inline constexpr char kVerdictSchema[] = "assay.verdict/1";

// From best to worst.
enum class Change { kUnchanged, kImproved, kNew, kInconclusive, kMissing, kRegressed };

// One id of assay's own contenders, with its check and its measurement taken together.
struct RowVerdict {
  Row row;
  Change change = Change::kUnchanged;
  std::optional<Decision> time;   // New over baseline.
  std::optional<double> machine;  // The original's change, where that was divided out.
  std::optional<std::int64_t> extra_bytes;
};

// What a finding is about. From the gravest down.
enum class Topic { kCheck, kReport, kMissing, kTime, kMemory, kCount, kError, kDemand, kCoverage };

// One reason not to pass.
struct Finding {
  Topic topic = Topic::kReport;
  ExitCode code = kFailed;  // Or kCannotJudge.
  std::string id;           // A row's, a utility, or empty if it is about the whole report.
  std::string reason;
  std::optional<std::string> repeat;  // A shell command that runs the row again.
  std::optional<std::string> waived;  // The waiver's reason. Such a finding does not count.
  std::string utility;                // Where it has one.
};

struct Verdict {
  ExitCode code = kCannotJudge;
  bool has_baseline = false;
  std::vector<Finding> findings;  // Failures, then doubts, then what was waived.
  std::vector<RowVerdict> rows;
  std::vector<std::string> notes;      // Things to know, such as an expired waiver.
  std::vector<std::string> narrowing;  // What the run's options left out.
};

// "unchanged", "time", and for a verdict's code "passed", "failed" or "cannot judge".
std::string name_of(Change change);
std::string name_of(Topic topic);
std::string name_of(ExitCode code);

void to_json(Json& out, const Verdict& verdict);

// A short text that leads with what failed.
std::string for_terminal(const Verdict& verdict);

}  // namespace assay::bench::gate
