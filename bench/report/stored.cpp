#include "bench/report/stored.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "bench/report/field.h"

namespace assay::bench {
namespace {

std::optional<std::string> text_if(const std::optional<Field>& field) {
  return field ? std::optional(field->text()) : std::nullopt;
}

std::optional<double> amount_if(const std::optional<Field>& field) {
  return field ? std::optional(field->at_least(0)) : std::nullopt;
}

std::int64_t bytes_if(const std::optional<Field>& field) { return field ? field->bytes() : 0; }

Row read_row(const Field& in) {
  const auto shared = in.find("shared_gpu");
  Row row{.utility = in.at("utility").text(),
          .case_name = text_if(in.find("case")).value_or(""),
          .dtype = text_if(in.find("dtype")),
          .contender = in.at("contender").text(),
          .device = in.at("device").text(),
          .ranks = in.at("ranks").count(),
          .backend = text_if(in.find("backend")),
          .mesh = text_if(in.find("mesh")),
          .shared_gpu = shared && shared->flag(),
          .stored_id = in.at("id").text()};
  if (row.stored_id.empty()) in.at("id").refuse("is empty");
  return row;
}

Check read_check(const Field& in) {
  static const std::vector<std::string> statuses{"pass", "fail", "diverges", "skipped"};
  Check check{.row = read_row(in),
              .status = Json(in.at("status").one_of(statuses)),
              .reason = text_if(in.find("reason")).value_or(""),
              .max_error = amount_if(in.find("max_error")),
              .bound_used = amount_if(in.find("bound_used")),
              .repeat = text_if(in.find("repeat"))};
  if (const auto oracles = in.find("oracles")) {
    for (const Field& oracle : oracles->items()) check.oracles.push_back(oracle.text());
  }
  return check;
}

// `floor_seconds` is the floor. Its rounds, which a report need not have, only add the spread.
std::vector<double> read_floors(const Field& in) {
  const double floor = amount_if(in.find("floor_seconds")).value_or(0);
  const auto field = in.find("floor_rounds");
  std::vector<double> rounds = field ? field->all_at_least(0) : std::vector<double>();
  if (floor == 0) return {};
  if (rounds.empty() || *std::min_element(rounds.begin(), rounds.end()) == 0) return {floor};
  const double scale = floor / median(rounds);
  for (double& round : rounds) round *= scale;
  return rounds;
}

Paces read_paces(const Field& in) {
  constexpr std::size_t kMostJobs = 8;  // Fitting them takes time with the cube of their number.
  Paces paces;
  if (const auto single = in.find("pace")) paces["pace"] = single->all_positive();
  if (const auto jobs = in.find("paces")) {
    if (!jobs->json().is_object()) jobs->refuse("must be an object");
    if (jobs->json().size() > kMostJobs) jobs->refuse(fmt::format("has over {} jobs", kMostJobs));
    for (const auto& job : jobs->json().items()) {
      if (job.key().find_first_not_of("abcdefghijklmnopqrstuvwxyz_") != std::string::npos) {
        jobs->refuse("must name its jobs in lower-case letters and underscores");
      }
      paces[job.key()] = jobs->at(job.key().c_str()).all_positive();
    }
  }
  return paces;
}

std::vector<double> read_process(const Field& in, std::size_t rounds) {
  const std::vector<double> process = in.all_at_least(0);
  if (process.size() != rounds) in.refuse("must have a number for each round");
  if (std::ranges::any_of(process,
                          [](double n) { return n >= kMostProcesses || n != std::floor(n); })) {
    in.refuse(fmt::format("must hold whole numbers below {}", kMostProcesses));
  }
  return process;
}

Measurement read_measurement(const Field& in) {
  Measurement measurement{.row = read_row(in),
                          .seconds = in.at("seconds").all_positive(),
                          .floor_rounds = read_floors(in),
                          .paces = read_paces(in),
                          .bytes_moved = bytes_if(in.find("bytes_moved")),
                          .output_bytes = bytes_if(in.find("output_bytes")),
                          .gpu_state = text_if(in.find("gpu_state"))};
  if (measurement.seconds.empty()) in.at("seconds").refuse("has no rounds");
  const std::int64_t peak = in.at("peak_bytes").bytes();
  measurement.device_peak_bytes = std::min(peak, bytes_if(in.find("device_peak_bytes")));
  measurement.host_peak_bytes = peak - measurement.device_peak_bytes;
  if (const auto shares = in.find("contention")) measurement.contention = shares->all_at_least(0);
  if (const auto process = in.find("process")) {
    measurement.process = read_process(*process, measurement.seconds.size());
  }
  if (const auto kernels = in.find("kernel_seconds")) {
    measurement.kernel_seconds = kernels->all_at_least(0);
  }
  if (const auto anchor = in.find("anchor_seconds")) {
    measurement.anchor_seconds = anchor->all_positive();
  }
  if (const auto counters = in.find("counters")) {
    if (!counters->json().is_object()) counters->refuse("must be an object");
    for (const auto& [name, value] : counters->json().items()) {
      if (!value.is_number()) counters->refuse("must hold only numbers");
      measurement.counters[name] = value;
    }
  }
  return measurement;
}

template <typename T>
std::vector<T> read_rows(const Field& array, T (*read)(const Field&)) {
  std::vector<T> rows;
  std::unordered_set<std::string> ids;
  for (const Field& item : array.items()) {
    const std::string& id = rows.emplace_back(read(item)).row.stored_id;
    if (!ids.insert(id).second) item.refuse("is a duplicate: another row has the id '" + id + "'");
  }
  return rows;
}

}  // namespace

Report read_report(const std::filesystem::path& path) {
  const Json document = read_json(path);
  const Field report(document, path, kReportSchema);
  const Field environment = report.at("environment");
  if (!environment.json().is_object()) environment.refuse("must be an object");
  return {environment.json(), read_rows(report.at("checks"), read_check),
          read_rows(report.at("measurements"), read_measurement)};
}

}  // namespace assay::bench
