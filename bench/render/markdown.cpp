#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

#include "bench/render/runs.h"
#include "bench/render/summary.h"
#include "bench/render/text.h"
#include "bench/render/trends.h"

namespace assay::bench::render {
namespace {

using Lines = std::vector<std::string>;

// GitHub refuses a comment of over 65,536 characters. Six lists of this many bytes, and the few
// lines around them, stay under that.
constexpr std::size_t kListBytes = 9'000;
constexpr std::size_t kListItems = 10;
constexpr std::size_t kTableRows = 40;
constexpr std::size_t kTextBytes = 400;
constexpr std::size_t kNamesShown = 5;

// Only a code span keeps GitHub from acting on @name, #123, :emoji: and bare addresses, which no
// backslash escapes. Its fence is longer than any run of backticks within.
std::string quoted(const std::string& text) {
  const std::string line = one_line(text, kTextBytes);
  if (line.find_first_not_of(' ') == std::string::npos) return "";
  std::string fence = "`";
  while (line.find(fence) != std::string::npos) fence += '`';
  const char* pad = fence.size() > 1 ? " " : "";
  return fmt::format("{0}{1}{2}{1}{0}", fence, pad, line);
}

// A table is split at its pipes before its code spans are read.
std::string cell(const std::string& text) {
  return boost::replace_all_copy(quoted(text), "|", "\\|");
}

// A line for each of as many items as fit, then a count of the others.
template <typename T, typename Line>
std::string limited(const std::vector<T>& items, std::size_t most, const char* noun, Line line_of) {
  std::string text;
  std::size_t shown = 0;
  for (; shown < std::min(items.size(), most); ++shown) {
    const std::string line = line_of(items[shown]);
    if (text.size() + line.size() > kListBytes) break;
    text += line + '\n';
  }
  if (shown == items.size()) return text;
  return fmt::format("{}\nLeft out here: {}. The HTML report has everything.\n", text,
                     counted(items.size() - shown, std::string("more ") + noun));
}

std::string finding_line(const gate::Finding& finding) {
  std::string line = fmt::format("- **{}** ({}) {}", standing_of(finding),
                                 gate::name_of(finding.topic), quoted(finding.id));
  line += "\n  - " + quoted(finding.reason);
  if (finding.waived) line += "\n  - Waiver: " + quoted(*finding.waived);
  // Part of a command is worse than none.
  if (finding.repeat && one_line(*finding.repeat).size() <= kTextBytes) {
    line += "\n  - Repeat: " + quoted(*finding.repeat);
  }
  return line;
}

std::string verdict_section(const Runs& runs) {
  const gate::Verdict& verdict = runs.verdict;
  std::string text =
      fmt::format("## assay: {}\n\n{}\n\n- Report: {}\n", headline(verdict),
                  fmt::join(totals(runs), "\n\n"), quoted(runs.subject().description()));
  if (runs.baseline) text += "- Baseline: " + quoted(runs.baseline->description()) + '\n';
  if (!runs.policy_file.empty()) text += "- Policy: " + quoted(runs.policy_file) + '\n';
  text += limited(verdict.notes, kListItems, "note",
                  [](const std::string& note) { return "- Note: " + quoted(note); });
  if (verdict.findings.empty()) return text;
  return text + "\n### Findings\n\n" +
         limited(verdict.findings, kListItems, "finding", finding_line);
}

std::string never_checked_section(const Report& report) {
  std::string text = "\n### Never checked\n\n";
  for (const std::string& gap : gaps(report)) text += "- " + gap + '\n';
  if (const Lines names = unchecked_utilities(report); !names.empty()) {
    text += "- No check of assay's own code ran for " + quoted(some_of(names, kNamesShown)) + ".\n";
  }
  const std::vector<Skips> groups = skips_by_reason(report);
  if (groups.empty()) return text + "- No check was skipped.\n";
  return text + limited(groups, kListItems, "reason", [](const Skips& skips) {
           return fmt::format("- {} skipped: {} ({})", fmt::group_digits(skips.count),
                              quoted(skips.reason), quoted(some_of(skips.utilities, kNamesShown)));
         });
}

std::string steps_section(const Runs& runs) {
  if (runs.all.size() < 2) return "";
  const Trends trends = trends_of(runs);
  std::vector<std::pair<const Row*, const Step*>> steps;
  for (const Trend& trend : trends.rows) {
    for (const Step& step : trend.steps) steps.emplace_back(&trend.latest->row, &step);
  }
  std::ranges::stable_sort(steps, std::greater(), [](auto& entry) { return entry.second->to; });
  std::string text = fmt::format("\n### Steps over {}\n\n", counted(trends.runs.size(), "report"));
  if (steps.empty()) {
    text += trends.rows.empty() ? "There are no comparable times to follow.\n" : "None.\n";
  }
  text += limited(steps, kListItems, "step", [&](const auto& entry) {
    const auto& [row, step] = entry;
    return fmt::format("- {} **{}** at {}, after {}: {}", quoted(row->id()),
                       gate::name_of(step->change), quoted(trends.labels[step->to]),
                       quoted(trends.labels[step->from]), quoted(step->what));
  });
  return text + '\n' + limited(trends.left_out, kListItems, "report", [](const std::string& why) {
           return "- Not in the trend: " + quoted(why);
         });
}

std::string ratio_text(const std::optional<Figure>& figure) {
  if (!figure) return "";
  const auto number = [](double x) { return fmt::format("{:.{}f}", x, x < 10 ? 2 : 1); };
  if (!figure->spread) return number(figure->value) + "×";
  return fmt::format("{}× ({}–{})", number(figure->value), number(figure->spread->low),
                     number(figure->spread->high));
}

std::string change_text(const Figures& row) {
  if (row.verdict == nullptr) return "";
  std::string text = gate::name_of(row.verdict->change);
  if (!row.verdict->time) return text;
  const auto [low, estimate, high] = row.verdict->time->ratio;
  const std::size_t pairs = row.measurement->pairs.size();
  text += ", " + percent_change(estimate);
  if (pairs == 0) return text;
  return fmt::format("{} ({} to {} in {} pairs)", text, percent_change(low), percent_change(high),
                     pairs);
}

std::string measurements_section(const Runs& runs) {
  std::vector<Figures> rows = figures_of(runs);
  std::erase_if(rows, [](const Figures& row) { return !row.measurement->row.is_judged(); });
  if (rows.empty()) return "";
  std::ranges::stable_sort(rows, std::greater(), [](const Figures& row) {
    return row.verdict ? row.verdict->change : gate::Change::kUnchanged;
  });
  const bool compared = runs.baseline.has_value();
  const std::string lines = limited(rows, kTableRows, "row", [&](const Figures& row) {
    return fmt::format("| {} | {}{} | {} | {:.1f} |{}", cell(row.measurement->row.id()),
                       row.measurement->near_miss ? kNearMiss : ratio_text(row.speedup),
                       row.yardstick == "aten" ? " over aten" : "", ratio_text(row.floor_ratio),
                       static_cast<double>(row.measurement->peak_bytes()) / (1 << 20),
                       compared ? " " + change_text(row) + " |" : "");
  });
  return fmt::format(
      "\n<details>\n<summary>{} of assay's own code, with 95% intervals</summary>\n\n"
      "| row | speed-up | time over floor | peak MiB |{}\n|---|--:|--:|--:|{}\n{}\n</details>\n",
      counted(rows.size(), "measurement"), compared ? " against the baseline |" : "",
      compared ? "---|" : "", lines);
}

}  // namespace

std::string as_markdown(const Runs& runs) {
  return verdict_section(runs) + never_checked_section(runs.subject().report) +
         steps_section(runs) + measurements_section(runs);
}

}  // namespace assay::bench::render
