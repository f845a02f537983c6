#include "bench/render/render.h"

#include <fmt/format.h>

#include <map>
#include <ranges>

#include "bench/render/runs.h"
#include "bench/render/summary.h"
#include "bench/report/files.h"

namespace assay::bench::render {

namespace {

const std::map<std::string, std::string (*)(const Runs&)>& writers() {
  static const std::map<std::string, std::string (*)(const Runs&)> all{
      {"html", as_html},           {"markdown", as_markdown}, {"junit", as_junit},
      {"benchmark", as_benchmark}, {"bencher", as_bencher},   {"csv", as_csv}};
  return all;
}

}  // namespace

std::vector<std::string> formats() {
  const auto names = std::views::keys(writers());
  return {names.begin(), names.end()};
}

ExitCode render_command(const Request& request) {
  std::vector<std::string> inputs = request.reports;
  inputs.insert(inputs.end(), {request.baseline, request.policy});
  const bool is_data =
      request.format == "benchmark" || request.format == "bencher" || request.format == "csv";
  if (is_data && request.reports.size() > 1) {
    throw InputError(fmt::format("--format {} takes one report, but got {}", request.format,
                                 request.reports.size()));
  }
  require_writable(request.out, inputs);
  const Runs runs = read_runs(request);
  write_atomically(request.out, writers().at(request.format)(runs));
  const bool is_empty_table = request.format == "csv" && runs.subject().report.measurements.empty();
  if (request.format != "bencher" && !is_empty_table) return kPassed;
  // The file has no place for it.
  for (const std::string& gap : never_checked(runs.subject().report)) {
    fmt::print(stderr, "Never checked: {}\n", gap);
  }
  return kPassed;
}

}  // namespace assay::bench::render
