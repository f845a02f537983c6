#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bench/report/exit.h"
#include "bench/report/problem.h"

// The rows of a report. reports/report.schema.json describes each field.
namespace assay::bench {

inline constexpr char kReportSchema[] = "assay.report/1";

// The `utility` of a failure that belongs to no case, such as ranks that could not start.
inline constexpr char kHarnessUtility[] = "assay";

// How the names of the cases start whose inputs are drawn anew in each run.
inline constexpr char kDrawnCase[] = "drawn";

// How a time is marked whose contender missed a bound.
inline constexpr char kNearMiss[] = "near miss";

// The way in which times are measured. Those of two methods are never compared.
inline constexpr int kMethod = 2;

// That may time one row.
inline constexpr int kMostProcesses = 32;

// One contender on one piece of work.
struct Row {
  std::string utility;
  std::string case_name;
  std::optional<std::string> dtype;
  std::string contender;
  std::string device;
  int ranks = 1;
  std::optional<std::string> backend;
  std::optional<std::string> mesh;
  bool shared_gpu = false;
  std::string stored_id;  // Of a row that was read from a file, which need not name its case.

  // The case's name and dtype, as `--case` takes them.
  std::string case_key() const;
  // The same for rows that did the same work.
  std::string work() const;
  std::string id() const;
  bool is_candidate() const { return contender.starts_with("candidate"); }
  bool is_peer() const { return contender.starts_with("peer"); }
  // Whether a failure is assay's or its user's. Originals and peers are only yardsticks.
  bool is_judged() const { return contender == "tuned" || contender == "aten" || is_candidate(); }
  // False on a device that only stands in for one, and so proves nothing of a CPU or a GPU.
  bool is_on_hardware() const { return device == "cpu" || device == "cuda"; }
};

enum class Status { kPass, kDiverges, kSkipped, kFail };  // From best to worst.

struct Check {
  Row row;
  Status status = Status::kSkipped;
  std::string reason;
  std::optional<double> max_error;
  std::optional<double> bound_used;
  std::vector<std::string> oracles;
  std::optional<std::string> repeat;
  std::string shrunk;  // Of a candidate's leading failure: the smaller input, or why there is none.
  Kind kind = Kind::kNone;  // With `reason` and `subject`, the Problem of a failure.
  std::string subject;
  bool near_miss = false;  // It failed by rounding alone, and is as near as the original.
  std::string note;        // How a candidate went wrong where that does not count.
  int inputs = 1;          // A described case has many.
  std::string choices;     // Those that make the failing one, in JSON.

  // Turns a failure into a note.
  void excuse(const std::string& why) {
    *this = {.row = row, .reason = why + ", so what it does is only noted", .note = reason};
  }
  // Says which of a described case's inputs it failed on.
  void place(const std::string& about, const std::string& its_choices) {
    reason += "; with " + about;
    choices = its_choices;
  }

  Problem problem() const { return {kind, reason, subject}; }
  bool is_wrong() const { return status == Status::kFail && !near_miss; }
  bool is_worse_than(const Check& other) const {
    return std::pair(status, is_wrong()) > std::pair(other.status, other.is_wrong());
  }
  void fail(const Problem& why) {
    status = Status::kFail;
    near_miss = false;
    std::tie(kind, reason, subject) = std::tie(why.kind, why.text, why.subject);
  }
};

inline Check failed(const Row& row, const Problem& why) {
  Check check{row};
  check.fail(why);
  return check;
}

using Counts = std::map<std::string, std::int64_t>;

// Two fresh processes that took turns, for so many calls each: the mean call of each side.
struct Pair {
  double seconds = 0, baseline_seconds = 0;
  int calls = 0;
};

struct Measurement {
  Row row;
  std::vector<double> seconds;  // Each round's mean call.
  // Off the CPU: the same rounds without the time of launching the call's kernels.
  std::vector<double> kernel_seconds;
  std::vector<double> floor_rounds;  // Empty for a job that moves no bytes.
  // For each round, the number of the process that timed it. Empty if one timed them all.
  std::vector<int> process;
  std::int64_t bytes_moved = 0;
  std::int64_t host_peak_bytes = 0;
  std::int64_t device_peak_bytes = 0;
  std::int64_t output_bytes = 0;
  Counts counts;                           // Exact, and gated.
  std::map<std::string, double> counters;  // The workload's own, and only reported.
  std::optional<std::string> gpu_state;
  // Of a candidate: the rounds of `tuned` that took turns with it, in its own process.
  std::vector<double> anchor_seconds;
  std::vector<Pair> pairs;
  bool near_miss = false;  // Its contender missed a bound, so it is never ranked or gated.

  std::int64_t peak_bytes() const { return host_peak_bytes + device_peak_bytes; }
  std::optional<double> floor_seconds() const;
};

struct Report {
  Json environment = Json::object();
  std::vector<Check> checks;
  std::vector<Measurement> measurements;
  std::shared_ptr<Report> baseline;  // Of a paired run: the other side's workloads.
  std::vector<Row> dropped;          // Of that side: those that only its own catalog has.

  // Null if the environment does not say.
  Json fact(const std::string& key) const { return environment.value(key, Json()); }
  Json method() const { return environment.value("method", Json(1)); }

  // Whether `--deadline` ended the run before it had done everything.
  bool is_cut_short() const { return fact("deadline_passed") == true; }
  void mark_cut_short() { environment["deadline_passed"] = true; }

  int count(Status status) const;
  bool has_wrong_check() const { return std::ranges::any_of(checks, &Check::is_wrong); }
  Check& check_of(const Row& row);  // It must have one.
  // Adds the rows of another part of the run, and the facts that this one lacks.
  void append(const Report& part);
};

// The exit code of `run` and `verify`.
ExitCode outcome(const Report& report);

// An order of checks, with failures first. A wrong result in one process says the most, and an
// exception that was not raised the least.
bool tells_more(const Check& a, const Check& b);

double median(std::vector<double> values);

NLOHMANN_JSON_SERIALIZE_ENUM(Status, {{Status::kFail, "fail"},
                                      {Status::kPass, "pass"},
                                      {Status::kDiverges, "diverges"},
                                      {Status::kSkipped, "skipped"}})

void to_json(Json& out, const Row& row);
void from_json(const Json& in, Row& row);
void to_json(Json& out, const Check& check);
void from_json(const Json& in, Check& check);
void to_json(Json& out, const Measurement& measurement);
void from_json(const Json& in, Measurement& measurement);
void to_json(Json& out, const Report& report);

// Reads a report that anyone may have written or edited. Only the keys that the schema requires
// need be there, and `environment` may be empty. Throws InputError with the place and the cause.
Report read_report(const std::filesystem::path& path);

}  // namespace assay::bench
