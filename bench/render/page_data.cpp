#include "bench/render/figures.h"

#include <fmt/format.h>

#include <cmath>
#include <cstdlib>

#include "bench/render/text.h"
#include "bench/render/trends.h"

namespace assay::bench::render {
namespace {

// More digits would only make the file larger.
double rounded(double value) { return std::strtod(fmt::format("{:.4g}", value).c_str(), nullptr); }

Json figure(const std::optional<Figure>& shown) {
  if (!shown || !std::isfinite(shown->value)) return nullptr;
  Json out = Json::array({rounded(shown->value)});
  if (shown->spread && std::isfinite(shown->spread->high)) {
    out.push_back(rounded(shown->spread->low));
    out.push_back(rounded(shown->spread->high));
  }
  return out;
}

Json figure(const std::optional<Decision>& change) {
  return change ? figure(Figure{change->ratio.estimate, change->ratio}) : Json();
}

Json named(const Row& row) {
  std::string where = row.device;
  if (row.backend || row.ranks > 1) {
    where += fmt::format(" {}×{}", row.backend.value_or(""), row.ranks);
  }
  if (row.shared_gpu) where += " (shared GPU)";
  const std::string work = row.case_name.empty() ? row.id() : row.case_name;
  return {{"id", one_line(row.id())},
          {"utility", one_line(row.utility)},
          {"work", one_line(work + (row.dtype ? " · " + *row.dtype : "") + " · " + where)},
          {"contender", one_line(row.contender)}};
}

void add_error(Json& out, const Check& check) {
  if (check.max_error) out["error"] = rounded(*check.max_error);
  if (check.bound_used) out["bound"] = rounded(*check.bound_used);
}

// "wrong" sets a failed original or peer apart from a failure that counts.
Json state_of(const Check& check) {
  return check.status == Status::kFail && !check.row.is_judged() ? Json("wrong")
                                                                 : Json(check.status);
}

Json checks_data(const Report& report) {
  Json rows = Json::array();
  for (const Check& check : report.checks) {
    Json& out = rows.emplace_back(named(check.row));
    out["state"] = state_of(check);
    if (!check.reason.empty())
      out["reason"] = visible(check.note.empty() ? check.reason : check.reason + ": " + check.note);
    add_error(out, check);
  }
  return rows;
}

Json measurements_data(const Runs& runs) {
  Json rows = Json::array();
  for (const Figures& figures : figures_of(runs)) {
    const Measurement& measurement = *figures.measurement;
    Json& out = rows.emplace_back(named(measurement.row));
    out["time"] = figure(figures.time);
    if (!measurement.kernel_seconds.empty()) {
      out["kernels"] = rounded(median(measurement.kernel_seconds));
    }
    out["speedup"] = figure(figures.speedup);
    out["yardstick"] = figures.yardstick;
    out["floor"] = figure(figures.floor_ratio);
    for (const Pair& pair : measurement.pairs) {
      out["pairs"].push_back({rounded(pair.baseline_seconds), rounded(pair.seconds)});
    }
    out["peak"] = measurement.peak_bytes();
    out["output"] = measurement.output_bytes;
    if (figures.verdict && runs.baseline) {
      out["state"] = gate::name_of(figures.verdict->change);
      out["change"] = figure(figures.verdict->time);
      if (const auto change = figures.verdict->time) {  // To the digit as a finding has them.
        const auto [low, estimate, high] = change->ratio;
        out["changeText"] = {percent_change(estimate),
                             percent_change(low) + " to " + percent_change(high)};
      }
    }
    if (figures.check) {
      add_error(out, *figures.check);
      if (figures.check->status == Status::kFail) out["state"] = state_of(*figures.check);
    }
    if (measurement.near_miss) out["state"] = kNearMiss;
  }
  return rows;
}

Json trends_data(const Runs& runs) {
  if (runs.all.size() < 2) return nullptr;
  const Trends trends = trends_of(runs);
  Json labels = Json::array(), left_out = Json::array(), rows = Json::array();
  for (const std::string& label : trends.labels) labels.push_back(one_line(label));
  for (const std::string& why : trends.left_out) left_out.push_back(one_line(why));
  for (const Trend& trend : trends.rows) {
    Json& out = rows.emplace_back(named(trend.latest->row));
    for (const auto& time : trend.times) out["times"].push_back(figure(time));
    out["overall"] = figure(trend.overall);
    out["steps"] = Json::array();
    for (const Step& step : trend.steps) {
      out["steps"].push_back({{"from", step.from},
                              {"to", step.to},
                              {"state", gate::name_of(step.change)},
                              {"what", one_line(step.what)}});
    }
  }
  return {{"runs", labels}, {"leftOut", left_out}, {"rows", std::move(rows)}};
}

Json environment_data(const Report& report) {
  Json facts = Json::array();
  for (const auto& [key, value] : report.environment.items()) {
    if (value.is_null()) continue;
    const std::string text = value.is_string() ? value.get<std::string>() : to_text(value, 0);
    facts.push_back(Json::array({one_line(key), one_line(text)}));
  }
  return facts;
}

}  // namespace

Json page_data(const Runs& runs) {
  return {{"measurements", measurements_data(runs)},
          {"checks", checks_data(runs.subject().report)},
          {"trends", trends_data(runs)},
          {"environment", environment_data(runs.subject().report)}};
}

}  // namespace assay::bench::render
