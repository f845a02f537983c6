#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "bench/report/field.h"
#include "bench/report/report.h"

namespace assay::bench {
namespace {

std::optional<std::string> text_if(const std::optional<Field>& field) {
  return field ? std::optional(field->text()) : std::nullopt;
}

std::optional<double> amount_if(const std::optional<Field>& field) {
  return field ? std::optional(field->at_least(0)) : std::nullopt;
}

std::int64_t bytes_if(const std::optional<Field>& field) { return field ? field->bytes() : 0; }

bool flag_if(const std::optional<Field>& field) { return field && field->flag(); }

Row read_row(const Field& in) {
  Row row{.utility = in.at("utility").text(),
          .case_name = text_if(in.find("case")).value_or(""),
          .dtype = text_if(in.find("dtype")),
          .contender = in.at("contender").text(),
          .device = in.at("device").text(),
          .ranks = in.at("ranks").count(),
          .backend = text_if(in.find("backend")),
          .mesh = text_if(in.find("mesh")),
          .shared_gpu = flag_if(in.find("shared_gpu")),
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
              .repeat = text_if(in.find("repeat")),
              .shrunk = text_if(in.find("shrunk")).value_or(""),
              .kind = Json(text_if(in.find("kind"))),
              .subject = text_if(in.find("subject")).value_or(""),
              .near_miss = flag_if(in.find("near_miss")),
              .note = text_if(in.find("note")).value_or(""),
              .choices = text_if(in.find("choices")).value_or("")};
  if (const auto inputs = in.find("inputs")) check.inputs = inputs->count();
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

std::vector<int> read_process(const Field& in, std::size_t rounds) {
  const std::vector<double> process = in.all_at_least(0);
  if (process.size() != rounds) in.refuse("must have a number for each round");
  if (std::ranges::any_of(process,
                          [](double n) { return n >= kMostProcesses || n != std::floor(n); })) {
    in.refuse(fmt::format("must hold whole numbers below {}", kMostProcesses));
  }
  return {process.begin(), process.end()};
}

Measurement read_measurement(const Field& in) {
  Measurement measurement{.row = read_row(in),
                          .seconds = in.at("seconds").all_positive(),
                          .floor_rounds = read_floors(in),
                          .bytes_moved = bytes_if(in.find("bytes_moved")),
                          .output_bytes = bytes_if(in.find("output_bytes")),
                          .gpu_state = text_if(in.find("gpu_state")),
                          .near_miss = flag_if(in.find("near_miss"))};
  if (measurement.seconds.empty()) in.at("seconds").refuse("has no rounds");
  const std::int64_t peak = in.at("peak_bytes").bytes();
  measurement.device_peak_bytes = std::min(peak, bytes_if(in.find("device_peak_bytes")));
  measurement.host_peak_bytes = peak - measurement.device_peak_bytes;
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
    for (const auto& [name, value] : counters->members())
      measurement.counters[name] = value.number();
  }
  if (const auto counts = in.find("counts")) {
    for (const auto& [name, value] : counts->members()) measurement.counts[name] = value.bytes();
  }
  if (const auto pairs = in.find("pairs")) {
    for (const Field& pair : pairs->items()) {
      measurement.pairs.push_back({pair.at("seconds").positive(),
                                   pair.at("baseline_seconds").positive(),
                                   pair.at("calls").count()});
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

Report read_contents(const Field& in) {
  const Field environment = in.at("environment");
  if (!environment.json().is_object()) environment.refuse("must be an object");
  return {environment.json(), read_rows(in.at("checks"), read_check),
          read_rows(in.at("measurements"), read_measurement)};
}

}  // namespace

void from_json(const Json& in, Row& row) { row = read_row({in, "row"}); }

void from_json(const Json& in, Check& check) { check = read_check({in, "check"}); }

void from_json(const Json& in, Measurement& m) { m = read_measurement({in, "measurement"}); }

Report read_report(const std::filesystem::path& path) {
  const Json document = read_json(path);
  const Field in(document, path, kReportSchema);
  Report report = read_contents(in);
  if (const auto baseline = in.find("baseline")) {
    report.baseline = std::make_shared<Report>(read_contents(*baseline));
    for (const Field& row : baseline->at("dropped").items())
      report.baseline->dropped.push_back(read_row(row));
  }
  return report;
}

}  // namespace assay::bench
