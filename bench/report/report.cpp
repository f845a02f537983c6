#include "bench/report/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace assay::bench {
namespace {

// Each list of fields serves both directions.
template <typename R, typename Visit>
void row_fields(R& row, Visit visit) {
  visit("utility", row.utility);
  visit("case", row.case_name);
  visit("dtype", row.dtype);
  visit("contender", row.contender);
  visit("device", row.device);
  visit("ranks", row.ranks);
  visit("backend", row.backend);
  visit("mesh", row.mesh);
  visit("shared_gpu", row.shared_gpu);
}

template <typename C, typename Visit>
void check_fields(C& check, Visit visit) {
  visit("status", check.status);
  visit("reason", check.reason);
  visit("max_error", check.max_error);
  visit("bound_used", check.bound_used);
  visit("oracles", check.oracles);
  visit("repeat", check.repeat);
}

template <typename M, typename Visit>
void measurement_fields(M& measurement, Visit visit) {
  visit("seconds", measurement.seconds);
  visit("floor_rounds", measurement.floor_rounds);
  visit("contention", measurement.contention);
  visit("paces", measurement.paces);
  visit("bytes_moved", measurement.bytes_moved);
  visit("host_peak_bytes", measurement.host_peak_bytes);
  visit("device_peak_bytes", measurement.device_peak_bytes);
  visit("output_bytes", measurement.output_bytes);
  visit("counters", measurement.counters);
  visit("gpu_state", measurement.gpu_state);
}

auto writer(Json& out) {
  return [&out](const char* key, const auto& value) { out[key] = value; };
}

auto reader(const Json& in) {
  return [&in](const char* key, auto& value) { in.at(key).get_to(value); };
}

}  // namespace

std::string Row::case_key() const { return dtype ? case_name + "/" + *dtype : case_name; }

std::string Row::work() const {
  return fmt::format("{}/{}/{}{}", utility, case_key(), device,
                     backend ? fmt::format("/{}x{}", *backend, ranks) : "");
}

std::string Row::id() const { return stored_id.empty() ? work() + "/" + contender : stored_id; }

bool Row::is_judged() const {
  return contender == "tuned" || contender == "aten" || contender.starts_with("candidate");
}

std::optional<double> Measurement::floor_seconds() const {
  return floor_rounds.empty() ? std::nullopt : std::optional(median(floor_rounds));
}

ExitCode outcome(const Report& report) {
  bool ran = false;
  std::map<std::pair<std::string, std::string>, bool> candidates_ran;
  for (const Check& check : report.checks) {
    if (!check.row.is_judged()) continue;
    if (check.status == Status::kFail) return kFailed;
    ran |= check.status != Status::kSkipped;
    if (check.row.contender.starts_with("candidate")) {
      candidates_ran[{check.row.utility, check.row.contender}] |= check.status != Status::kSkipped;
    }
  }
  // The run was made to judge them, so the passes of others cannot stand in for theirs.
  for (const auto& [candidate, did_run] : candidates_ran) ran &= did_run;
  return ran && !report.is_cut_short() ? kPassed : kCannotJudge;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return std::midpoint(values.at((values.size() - 1) / 2), values.at(values.size() / 2));
}

void to_json(Json& out, const Row& row) {
  out["id"] = row.id();
  row_fields(row, writer(out));
}

void from_json(const Json& in, Row& row) { row_fields(row, reader(in)); }

void to_json(Json& out, const Check& check) {
  out = check.row;
  check_fields(check, writer(out));
  if (!check.shrunk.empty()) out["shrunk"] = check.shrunk;
}

void from_json(const Json& in, Check& check) {
  in.get_to(check.row);
  check_fields(check, reader(in));
  check.shrunk = in.value("shrunk", "");
}

void to_json(Json& out, const Measurement& measurement) {
  out = measurement.row;
  measurement_fields(measurement, writer(out));
  out["floor_seconds"] = measurement.floor_seconds();
  out["peak_bytes"] = measurement.peak_bytes();
  if (!measurement.process.empty()) {
    out["process"] = std::vector<int>(measurement.process.begin(), measurement.process.end());
  }
  if (!measurement.kernel_seconds.empty()) out["kernel_seconds"] = measurement.kernel_seconds;
  if (!measurement.anchor_seconds.empty()) out["anchor_seconds"] = measurement.anchor_seconds;
}

void from_json(const Json& in, Measurement& measurement) {
  in.get_to(measurement.row);
  measurement_fields(measurement, reader(in));
  measurement.kernel_seconds = in.value("kernel_seconds", std::vector<double>());
  measurement.anchor_seconds = in.value("anchor_seconds", std::vector<double>());
}

void to_json(Json& out, const Report& report) {
  out = {{"schema", kReportSchema},
         {"environment", report.environment},
         {"checks", report.checks},
         {"measurements", report.measurements}};
}

}  // namespace assay::bench
