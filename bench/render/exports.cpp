#include <fmt/format.h>
#include <fmt/ranges.h>

#include <boost/algorithm/string/replace.hpp>
#include <cmath>

#include "bench/render/figures.h"
#include "bench/render/summary.h"
#include "bench/render/text.h"

namespace assay::bench::render {
namespace {

constexpr double kNanoseconds = 1e9;

// Other tools would chart the time of a wrong result as they do any other.
std::vector<Figures> right_figures(const Runs& runs) {
  std::vector<Figures> rows = figures_of(runs);
  std::erase_if(rows, [](const Figures& row) { return !row.is_right; });
  return rows;
}

std::optional<Interval> bounds_of(const Figure& figure) {
  return figure.spread && std::isfinite(figure.spread->high) ? figure.spread : std::nullopt;
}

Json metric(const Figure& figure, double unit = 1) {
  Json out{{"value", figure.value * unit}};
  if (const auto bounds = bounds_of(figure)) {
    out["lower_value"] = bounds->low * unit;
    out["upper_value"] = bounds->high * unit;
  }
  return out;
}

// A spreadsheet runs a cell that starts with one of these, quoted or not, and may trim it first.
std::string csv_text(const std::string& text) {
  const std::string line = one_line(text);
  const std::size_t first = line.find_first_not_of(' ');
  const bool is_formula = first != std::string::npos && line.find_first_of("=+-@") == first;
  return fmt::format("\"{}{}\"", is_formula ? "'" : "",
                     boost::replace_all_copy(line, "\"", "\"\""));
}

// Three cells: the value, and its interval.
std::string csv_figure(const std::optional<Figure>& figure) {
  if (!figure) return ",,";
  const auto bounds = bounds_of(*figure);
  if (!bounds) return fmt::format("{:.6g},,", figure->value);
  return fmt::format("{:.6g},{:.6g},{:.6g}", figure->value, bounds->low, bounds->high);
}

}  // namespace

std::string as_benchmark(const Runs& runs) {
  const Run& run = runs.subject();
  Json rows = Json::array();
  for (const Figures& row : right_figures(runs)) {
    const Measurement& m = *row.measurement;
    rows.push_back({{"name", m.row.id()},
                    {"run_name", m.row.id()},
                    {"run_type", "iteration"},
                    {"family_index", rows.size()},
                    {"per_family_instance_index", 0},
                    {"repetitions", 1},
                    {"repetition_index", 0},
                    {"threads", 1},
                    {"iterations", m.seconds.size()},
                    {"real_time", row.time.value * kNanoseconds},
                    {"cpu_time", row.time.value * kNanoseconds},
                    {"time_unit", "ns"},
                    {"peak_bytes", m.peak_bytes()}});
  }
  const Json context{
      {"date", run.fact("started")},
      {"executable", "assay"},
      {"caches", Json::array()},
      {"library_build_type", "release"},
      {"report", run.description()},
      {"never_checked", fmt::format("{}", fmt::join(never_checked(run.report), " "))}};
  return to_text({{"context", context}, {"benchmarks", rows}}, 1) + '\n';
}

std::string as_bencher(const Runs& runs) {
  Json rows = Json::object();
  for (const Figures& row : right_figures(runs)) {
    Json& measures = rows[row.measurement->row.id()];
    measures["latency"] = metric(row.time, kNanoseconds);
    measures["peak-memory"] = {{"value", row.measurement->peak_bytes()}};
    if (row.speedup) measures["speed-up-over-" + row.yardstick] = metric(*row.speedup);
    if (row.floor_ratio) measures["time-over-floor"] = metric(*row.floor_ratio);
  }
  return to_text(rows, 1) + '\n';
}

std::string as_csv(const Runs& runs) {
  std::string text =
      "id,utility,case,dtype,device,ranks,contender,check,seconds,seconds_low,seconds_high,speed_"
      "up,"
      "speed_up_low,speed_up_high,speed_up_over,over_floor,over_floor_low,over_floor_high,peak_"
      "bytes,"
      "output_bytes,max_error,never_checked\r\n";
  const std::string never =
      csv_text(fmt::format("{}", fmt::join(never_checked(runs.subject().report), " ")));
  for (const Figures& figures : figures_of(runs)) {
    const Measurement& m = *figures.measurement;
    const Check* check = figures.check;
    const std::string status = m.near_miss ? kNearMiss
                               : check     ? std::string(Json(check->status))
                                           : "";
    const std::vector<std::string> cells{
        csv_text(m.row.id()),
        csv_text(m.row.utility),
        csv_text(m.row.case_name),
        csv_text(m.row.dtype.value_or("")),
        csv_text(m.row.device),
        std::to_string(m.row.ranks),
        csv_text(m.row.contender),
        csv_text(status),
        csv_figure(figures.time),
        csv_figure(figures.speedup),
        csv_text(figures.yardstick),
        csv_figure(figures.floor_ratio),
        std::to_string(m.peak_bytes()),
        std::to_string(m.output_bytes),
        check && check->max_error ? fmt::format("{:.6g}", *check->max_error) : "",
        never};
    text += fmt::format("{}\r\n", fmt::join(cells, ","));
  }
  return text;
}

}  // namespace assay::bench::render
