#include "bench/render/terminal.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "bench/render/columns.h"
#include "bench/render/figures.h"
#include "bench/report/text.h"
#include "bench/statistics/decision.h"
#include "bench/statistics/ranking.h"

namespace assay::bench::render {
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

// Time, speed-up, floor and memory. A speed-up names its yardstick, unless that is the usual one.
Cells cells_of(const Figures& figures, const std::string& usual) {
  const Measurement& m = *figures.measurement;
  std::string time = time_text(figures.time.value), speedup;
  // On a GPU, the kernels' own time follows the call's.
  if (!m.kernel_seconds.empty())
    time += fmt::format(" (kernels {})", time_text(median(m.kernel_seconds)));
  if (figures.speedup) speedup = times_text(figures.speedup->value);
  if (figures.yardstick == "aten" && usual != "aten") speedup += " aten";
  return {time, speedup, figures.floor_ratio ? times_text(figures.floor_ratio->value) : "",
          bytes_text(m.peak_bytes())};
}

std::string error_text(std::optional<double> error) {
  return error ? fmt::format("{:.1e}", *error) : "";
}

std::string workload_title(const Row& row) {
  return fmt::format("{}{}{}", row.case_name, row.dtype ? ", " + *row.dtype : "",
                     row.backend ? fmt::format(", {} x{}", *row.backend, row.ranks) : "");
}

// The checks of one line.
struct Tally {
  std::string key, name, contender;
  std::map<Status, int> counts;
  std::optional<double> max_error;

  void add(const Check& check) {
    ++counts[check.status];
    // A described case has results of any size, so its absolute error says nothing.
    if (check.inputs == 1) max_error = std::max(max_error, check.max_error);
  }

  // A divergence is a pass for all but the original.
  Cells cells() {
    const int diverges = counts[Status::kDiverges];
    return {std::to_string(counts[Status::kPass] + (contender == "original" ? 0 : diverges)),
            std::to_string(counts[Status::kFail]), std::to_string(counts[Status::kSkipped]),
            std::to_string(diverges)};
  }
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

// A line for each family and each candidate, or for each contender of each utility.
std::string checks_table(const Report& report, bool verbose) {
  const Json families = report.fact("families");
  std::vector<Tally> tallies;
  for (const Check& check : report.checks) {
    const Row& row = check.row;
    if (!verbose && !row.is_judged()) continue;
    const bool is_apart = verbose || row.is_candidate();
    const std::string name = !is_apart && families.contains(row.utility)
                                 ? families[row.utility].get<std::string>()
                                 : row.utility;
    const std::string contender = is_apart ? row.contender : "";
    Tally& tally = find_or_add(tallies, &Tally::key, fmt::format("{}/{}", name, contender));
    std::tie(tally.name, tally.contender) = std::tie(name, contender);
    tally.add(check);
  }
  std::vector<Cells> lines{{"checks", "", "passed", "failed", "skipped", "original is wrong"}};
  if (verbose) lines[0].emplace_back("error");
  for (Tally& tally : tallies) {
    Cells& line = lines.emplace_back(tally.cells());
    line.insert(line.begin(), {tally.name, tally.contender});
    if (verbose) line.push_back(error_text(tally.max_error));
  }
  return columns(lines, 2);
}

// Of the workloads that have no ranking. Peers are there only if they were asked for.
std::string times_table(const Index& index, bool verbose) {
  const Report& report = index.report();
  const std::set<std::string> ranked = contested(report);
  const bool has_originals = std::ranges::any_of(
      report.measurements, [](const Measurement& m) { return m.row.contender == "original"; });
  const std::string usual = has_originals ? "original" : "aten";
  std::vector<Cells> lines{{"workloads", "time", "speed-up", "of floor", "memory"},
                           {"", "", "over " + usual},
                           {"(better is)", "lower", "higher", "lower", "lower"}};
  const std::size_t heading = lines.size();
  if (verbose) lines.front().emplace_back("error"), lines.back().emplace_back("lower");
  std::string utility, work;
  for (const Measurement& m : report.measurements) {
    const Row& row = m.row;
    const bool is_tuned = row.contender == "tuned";
    const bool is_asked_for =
        row.contender == "compiled" || (row.is_peer() && report.fact("with_peers") == true);
    if (ranked.contains(row.utility) || !(verbose || is_tuned || is_asked_for)) continue;
    if (std::exchange(utility, row.utility) != row.utility) lines.push_back({utility});
    const bool is_first = std::exchange(work, row.work()) != row.work();
    if (is_first && !is_tuned) lines.push_back({"  " + workload_title(row)});
    const Figures figures = figures_of(m, index);
    Cells& line = lines.emplace_back(cells_of(figures, usual));
    line.insert(line.begin(),
                is_first && is_tuned ? "  " + workload_title(row) : "    " + row.contender);
    if (m.near_miss) line.front() += fmt::format(" ({})", kNearMiss);
    if (verbose && figures.check != nullptr) line.push_back(error_text(figures.check->max_error));
  }
  return lines.size() == heading ? "" : '\n' + columns(lines, 1);
}

std::string ranked_table(const std::vector<const Measurement*>& field, const Index& index) {
  const std::vector<Standing> order = ranking(field, index);
  const Measurement* tuned = index.beside(*field.front(), "tuned");
  const std::string usual = index.beside(*field.front(), "original") ? "original" : "aten";
  std::vector<Cells> lines{
      {"  rank", "contender", "time", "of tuned", "95% interval", "speed-up", "of floor", "memory"},
      {"", "(better is)", "lower", "lower", "", "higher", "lower", "lower"}};
  for (const auto& [m, place, tie] : order) {
    Cells line = cells_of(figures_of(*m, index), usual);
    const Interval of_tuned = tuned ? time_over(*m, *tuned, index).interval() : Interval();
    const bool has_interval = tuned && m != tuned && place > 0;
    line.insert(line.begin() + 1,
                {tuned ? times_text(of_tuned.estimate) : "",
                 has_interval ? fmt::format("{:.3g}-{:.3g}", of_tuned.low, of_tuned.high) : ""});
    const std::string rank = m->near_miss ? kNearMiss
                             : place == 0 ? "-"
                                          : fmt::format("{}{}", place, tie ? " tie" : "");
    line.insert(line.begin(), {"  " + rank, m->row.contender});
    lines.push_back(line);
  }
  const Row& row = field.front()->row;
  return fmt::format(
      "\n{}{}{}",
      paragraph("",
                fmt::format("{}: {}; speed-up over {}", row.utility, workload_title(row), usual)),
      columns(lines, 2),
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
  std::vector<Cells> lines{
      {"against the baseline", "pairs", "change in time", "the gate's interval"}};
  const auto is_paired = [](const Measurement& m) { return m.pairs.size() > 1; };
  const std::size_t rows = std::ranges::count_if(report.measurements, is_paired);
  for (const Measurement& m : report.measurements) {
    if (!is_paired(m)) continue;
    const Interval change = decide_pairs(m, 0, rows).ratio;
    lines.push_back({m.row.id(), std::to_string(m.pairs.size()), percent_change(change.estimate),
                     percent_change(change.low) + " to " + percent_change(change.high)});
  }
  return lines.size() == 1 ? "" : "\n" + columns(lines, 1);
}

}  // namespace

std::string times_text(double ratio) { return fmt::format("{:.{}f}x", ratio, ratio < 10 ? 2 : 1); }

std::string for_terminal(const Report& report, bool verbose) {
  const Index index(report);
  return checks_table(report, verbose) + times_table(index, verbose) +
         ranked_tables(report, index) + paired_table(report) +
         failures_text(report, verbose || report.fact("with_peers") == true) +
         closing_text(index, verbose);
}

}  // namespace assay::bench::render
