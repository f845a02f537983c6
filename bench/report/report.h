#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bench/cli/exit.h"
#include "bench/report/json.h"

// The rows of a report. reports/report.schema.json describes each field.
namespace assay::bench {

inline constexpr char kReportSchema[] = "assay.report/1";

// The `utility` of a failure that belongs to no case, such as ranks that could not start.
inline constexpr char kHarnessUtility[] = "assay";

// That may time one row. The gate's work on the row grows with their number.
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
  // Whether a failure is assay's or its user's. Originals and peers are only yardsticks.
  bool is_judged() const;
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
};

// For each of some fixed jobs, by name, its time in each round. Only their ratios matter.
using Paces = std::map<std::string, std::vector<double>>;

struct Measurement {
  Row row;
  std::vector<double> seconds;
  // Off the CPU: the same rounds without the time of launching the call's kernels.
  std::vector<double> kernel_seconds;
  std::vector<double> floor_rounds;  // Empty for a job that moves no bytes.
  // For each round, the share of its time in which the machine ran other work on our cores.
  std::vector<double> contention;
  Paces paces;  // Empty off the CPU.
  // For each round, the number of the process that timed it. Empty if one timed them all.
  std::vector<double> process;
  std::int64_t bytes_moved = 0;
  std::int64_t host_peak_bytes = 0;
  std::int64_t device_peak_bytes = 0;
  std::int64_t output_bytes = 0;
  std::map<std::string, double> counters;
  std::optional<std::string> gpu_state;
  // Of a candidate: the rounds of `tuned` that took turns with it, in its own process.
  std::vector<double> anchor_seconds;

  std::int64_t peak_bytes() const { return host_peak_bytes + device_peak_bytes; }
  std::optional<double> floor_seconds() const;
};

struct Report {
  Json environment = Json::object();
  std::vector<Check> checks;
  std::vector<Measurement> measurements;

  // Whether `--deadline` ended the run before it had done everything.
  bool is_cut_short() const { return environment.value("deadline_passed", Json()) == true; }
  void mark_cut_short() { environment["deadline_passed"] = true; }
};

// The exit code of `run` and `verify`.
ExitCode outcome(const Report& report);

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

}  // namespace assay::bench
