#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "bench/protocol/options.h"
#include "bench/render/columns.h"
#include "bench/render/figures.h"
#include "bench/render/summary.h"
#include "bench/render/terminal.h"
#include "bench/render/text.h"

namespace assay::bench::render {
namespace {

std::string outcome_text(const Report& report) {
  const ExitCode code = outcome(report);
  const bool has_candidates = !options_of(report.environment).candidates.empty();
  const char* passed =
      report.baseline ? "The checks passed; only the gate judges the times." : "Passed.";
  const char* lead = code == kPassed         ? passed
                     : code == kFailed       ? "Failed."
                     : report.is_cut_short() ? "Not finished: the deadline passed."
                     : has_candidates        ? "No verdict: every check of a candidate was skipped."
                                             : "No verdict: every check was skipped.";
  return paragraph("", fmt::format("{} {}", lead, check_totals(report)));
}

std::string speed_text(const Index& index) {
  std::map<std::string, std::vector<double>> by_yardstick;
  for (const Measurement& m : index.report().measurements) {
    if (m.row.contender != "tuned") continue;
    if (const Figures figures = figures_of(m, index); figures.speedup) {
      by_yardstick[figures.yardstick].push_back(figures.speedup->value);
    }
  }
  std::string text;
  for (const auto& [yardstick, ratios] : by_yardstick) {
    const auto [least, most] = std::ranges::minmax(ratios);
    text += paragraph(
        "",
        fmt::format(
            "The speed-up of tuned over {} is {}{}.",
            yardstick == "aten" ? "aten, the same job in plain Torch calls," : "the original",
            times_text(median(ratios)),
            ratios.size() == 1 ? ""
                               : fmt::format(" in the median of {} workloads, from {} to {}",
                                             ratios.size(), times_text(least), times_text(most))));
  }
  return text;
}

std::string never_checked_text(const Report& report) {
  std::string text;
  for (const std::string& gap : never_checked(report)) text += paragraph("  - ", gap);
  return text.empty() ? text : "\nNever checked:\n" + text;
}

std::string next_text(const Report& report, bool verbose) {
  const Options asked = options_of(report.environment);
  std::vector<Cells> lines;
  const auto add = [&](bool applies, const char* what, const char* why) {
    if (applies) lines.push_back({std::string("  ") + what, why});
  };
  const bool passed = outcome(report) == kPassed, is_assays = asked.catalog.empty();
  add(outcome(report) == kFailed, "the repeat command", "runs one failure again");
  add(report.baseline != nullptr, "assay gate FILE",
      "judges the pairs in the report of --out FILE");
  add(passed && is_assays && asked.originals.empty(), "--originals DIR",
      "runs and times the originals, not just their committed goldens; scripts/fetch-originals in "
      "a checkout downloads them");
  add(passed && is_assays && asked.ranks == 1 && asked.candidates.empty(), "--ranks 2",
      "checks the distributed cases");
  add(passed && asked.times && asked.size == "small", "--size full",
      "times the sizes of real models");
  add(passed && !asked.times, "assay run", "also times and measures memory");
  add(!verbose, "--verbose", "shows every utility and contender");
  return lines.empty() ? "" : "\nTry next:\n" + columns(lines, 2);
}

}  // namespace

std::string closing_text(const Index& index, bool verbose) {
  const Report& report = index.report();
  return '\n' + outcome_text(report) + speed_text(index) + never_checked_text(report) +
         next_text(report, verbose);
}

}  // namespace assay::bench::render
