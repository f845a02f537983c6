#include "bench/render/terminal.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "bench/report/text.h"
#include "bench/statistics/decision.h"
#include "bench/statistics/ranking.h"

namespace assay::bench {
namespace {

std::string scaled(double value, double step, const std::vector<const char*>& units) {
  std::size_t unit = 0;
  for (; value >= 999.5 && unit + 1 < units.size(); ++unit) value /= step;
  return value < 999.5 ? fmt::format("{:.3g} {}", value, units[unit])
                       : fmt::format("{:.0f} {}", value, units[unit]);
}

std::string time_text(double seconds) {
  return scaled(seconds * 1e9, 1000, {"ns", "us", "ms", "s"});
}

std::string bytes_text(std::int64_t bytes) {
  return scaled(static_cast<double>(bytes), 1024, {"B", "KiB", "MiB", "GiB"});
}

std::string ratio(double value) { return fmt::format("{:.{}f}x", value, value < 10 ? 2 : 1); }

// The cells that both tables have: time, speed-up, floor and memory.
Cells figures_of(const Measurement& m, const Index& index) {
  const Measurement* original = index.beside(m, "original");
  const std::optional<Estimate> floor = time_over_floor(m);
  std::string time = time_text(time_of(m, index).value());
  // On a GPU, the kernels' own time follows the call's.
  if (!m.kernel_seconds.empty())
    time += fmt::format(" (kernels {})", time_text(median(m.kernel_seconds)));
  return {time, original ? ratio(time_over(*original, m, index).value()) : "",
          floor ? ratio(floor->value()) : "", bytes_text(m.peak_bytes())};
}

std::string error_text(std::optional<double> error) {
  return error ? fmt::format("{:.1e}", *error) : "";
}

std::string status_text(Status status) { return Json(status); }

std::string workload_title(const Row& row) {
  return fmt::format("{}{}{}", row.case_name, row.dtype ? ", " + *row.dtype : "",
                     row.backend ? fmt::format(", {} x{}", *row.backend, row.ranks) : "");
}

// The checks of one contender on one utility.
struct Tally {
  std::string contender;
  std::map<Status, int> counts;
  int near_misses = 0;
  std::optional<double> max_error;

  void add(const Check& check) {
    ++(check.near_miss ? near_misses : counts[check.status]);
    // A described case has results of any size, so its absolute error says nothing.
    if (check.inputs == 1) max_error = std::max(max_error, check.max_error);
  }

  std::string text() const {
    Cells parts;
    for (const auto& [status, count] : counts) {
      parts.push_back(fmt::format("{} {}", count, status_text(status)));
    }
    if (near_misses > 0) parts.push_back(fmt::format("{} {}", near_misses, kNearMiss));
    return fmt::format("{}", fmt::join(parts, ", "));
  }
};

struct Section {
  std::string utility;
  std::vector<Tally> tallies;
};

template <typename T>
T& find_or_add(std::vector<T>& items, std::string T::* name, const std::string& wanted) {
  for (T& item : items) {
    if (item.*name == wanted) return item;
  }
  items.emplace_back().*name = wanted;
  return items.back();
}

// The utilities that have a candidate.
std::set<std::string> contested(const Report& report) {
  std::set<std::string> utilities;
  for (const Check& check : report.checks) {
    if (check.row.is_candidate()) utilities.insert(check.row.utility);
  }
  return utilities;
}

std::string table(const Report& report, const Index& index) {
  std::vector<Section> sections;
  for (const Check& check : report.checks) {
    Section& section = find_or_add(sections, &Section::utility, check.row.utility);
    find_or_add(section.tallies, &Tally::contender, check.row.contender).add(check);
  }

  const std::set<std::string> ranked = contested(report);
  const bool timed = std::ranges::any_of(report.measurements,
                                         [&](auto& m) { return !ranked.contains(m.row.utility); });
  std::vector<Cells> lines;
  const auto add = [&](Cells line, const Cells& figures, const std::string& error) {
    if (timed) line.insert(line.end(), figures.begin(), figures.end());
    line.push_back(error);
    lines.push_back(std::move(line));
  };
  add({"", "contender", "checks"}, {"time", "speed-up", "floor", "memory"}, "error");
  for (const Section& section : sections) {
    std::string title = section.utility;
    for (const Tally& tally : section.tallies) {
      add({std::exchange(title, ""), tally.contender, tally.text()}, Cells(4),
          error_text(tally.max_error));
    }
    std::string work;
    for (const Measurement& m : report.measurements) {
      if (m.row.utility != section.utility || ranked.contains(section.utility)) continue;
      const bool first = std::exchange(work, m.row.work()) != m.row.work();
      const Check& check = *index.check(m.row.id());
      add({first ? "  " + workload_title(m.row) : "", m.row.contender,
           m.near_miss ? kNearMiss : status_text(check.status)},
          figures_of(m, index), error_text(check.max_error));
    }
  }
  return columns(lines, 3);
}

std::string ranked_table(const std::vector<const Measurement*>& field, const Index& index) {
  const std::vector<Standing> order = ranking(field, index);
  const Measurement* tuned = index.beside(*field.front(), "tuned");
  std::vector<Cells> lines{
      {"  rank", "contender", "time", "of tuned", "95% interval", "speed-up", "floor", "memory"}};
  for (const auto& [m, place, tie] : order) {
    Cells line = figures_of(*m, index);
    const Interval of_tuned = tuned ? time_over(*m, *tuned, index).interval() : Interval();
    const bool has_interval = tuned && m != tuned && place > 0;
    line.insert(line.begin() + 1,
                {tuned ? ratio(of_tuned.estimate) : "",
                 has_interval ? ratio(of_tuned.low) + " to " + ratio(of_tuned.high) : ""});
    const std::string rank = m->near_miss ? kNearMiss
                             : place == 0 ? "-"
                                          : fmt::format("{}{}", place, tie ? " tie" : "");
    line.insert(line.begin(), {"  " + rank, m->row.contender});
    lines.push_back(line);
  }
  if (index.beside(*field.front(), "original") == nullptr) {
    for (Cells& line : lines) line.erase(line.end() - 3);  // The speed-up is over the original.
  }
  const Row& row = field.front()->row;
  return fmt::format(
      "\n{}: {}\n{}{}", printable(row.utility), printable(workload_title(row)), columns(lines, 2),
      order.front().place == 0 ? fmt::format("  Ranks need {} rounds or more.\n", kFewestRounds)
                               : "");
}

// A table for each workload of a utility that has candidates, without anyone who failed a check.
std::string ranked_tables(const Report& report, const Index& index) {
  std::set<std::pair<std::string, std::string>> wrong;
  for (const Check& check : report.checks) {
    if (check.is_wrong()) wrong.emplace(check.row.utility, check.row.contender);
  }
  struct Field {
    std::string work;
    std::vector<const Measurement*> members;
  };
  std::vector<Field> fields;
  const std::set<std::string> ranked = contested(report);
  for (const Measurement& m : report.measurements) {
    if (!ranked.contains(m.row.utility) || wrong.contains({m.row.utility, m.row.contender}))
      continue;
    find_or_add(fields, &Field::work, m.row.work()).members.push_back(&m);
  }
  std::string text;
  for (const Field& field : fields) text += ranked_table(field.members, index);
  return text;
}

std::string paired_table(const Report& report) {
  std::vector<Cells> lines{{"against the baseline", "pairs", "change", "the gate's interval"}};
  const auto is_paired = [](const Measurement& m) { return m.pairs.size() > 1; };
  const std::size_t rows = std::ranges::count_if(report.measurements, is_paired);
  for (const Measurement& m : report.measurements) {
    if (!is_paired(m)) continue;
    const Interval change = decide_pairs(m, 0, rows).ratio;
    lines.push_back({m.row.id(), std::to_string(m.pairs.size()), percent_change(change.estimate),
                     percent_change(change.low) + " to " + percent_change(change.high)});
  }
  return lines.size() == 1 ? "" : "\n" + columns(lines, 1) + "`assay gate` judges the report.\n";
}

std::string totals(const Report& report) {
  std::map<std::string, int> skips;
  std::map<Status, int> counts;
  for (const Check& check : report.checks) {
    if (check.status == Status::kSkipped) ++skips[check.reason];
    if (check.row.is_judged() || check.status == Status::kSkipped) ++counts[check.status];
  }
  std::string text = "\n";
  for (const auto& [reason, count] : skips) {
    text += fmt::format("{} skipped: {}\n", count, printable(reason));
  }
  if (report.is_cut_short()) {
    text += "Not finished: the deadline passed.\n";
  } else if (outcome(report) == kCannotJudge && !contested(report).empty()) {
    text += "No verdict: every check of a candidate was skipped.\n";
  }
  if (report.fact("originals") == "goldens" && report.fact("catalog").is_null()) {
    text += "Checked against the committed goldens; --originals DIR also runs and times them.\n";
  }
  return text + fmt::format("{} passed ({} with a declared divergence), {} failed, {} skipped\n",
                            counts[Status::kPass] + counts[Status::kDiverges],
                            counts[Status::kDiverges], counts[Status::kFail],
                            counts[Status::kSkipped]);
}

}  // namespace

std::string columns(const std::vector<Cells>& lines, std::size_t first_numeric) {
  std::vector<std::size_t> widths;
  for (const Cells& line : lines) {
    widths.resize(std::max(widths.size(), line.size()));
    for (std::size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  std::string text;
  for (const Cells& line : lines) {
    for (std::size_t i = 0; i < line.size(); ++i) {
      text += i < first_numeric ? fmt::format("{:<{}}  ", printable(line[i]), widths[i])
                                : fmt::format("{:>{}}  ", printable(line[i]), widths[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string for_terminal(const Report& report) {
  const Index index(report);
  return table(report, index) + ranked_tables(report, index) + paired_table(report) +
         failures_text(report) + totals(report);
}

}  // namespace assay::bench
