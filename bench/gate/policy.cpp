#include "bench/gate/policy.h"

#include <fnmatch.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "bench/report/field.h"

namespace assay::bench::gate {
namespace {

struct Threshold {
  const char* key;
  double Thresholds::* member;
  double least;
};

constexpr Threshold kThresholds[] = {
    {"time_percent", &Thresholds::time_percent, 0},
    {"memory_percent", &Thresholds::memory_percent, 0},
    {"memory_bytes", &Thresholds::memory_bytes, 0},
    {"error_factor", &Thresholds::error_factor, 1},
    {"error_share_of_bound", &Thresholds::error_share_of_bound, 0}};

std::string words(const Field& in) {
  std::string text = in.text();
  if (text.find_first_not_of(" \t\r\n") == std::string::npos) in.refuse("is empty");
  return text;
}

std::string date(const Field& in) {
  const std::string text = in.text();
  int year = 0, length = 0;
  unsigned month = 0, day = 0;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the widths bound the values.
  std::sscanf(text.c_str(), "%4d-%2u-%2u%n", &year, &month, &day, &length);
  const bool plain = text.size() == 10 && text.find_first_not_of("0123456789-") == text.npos;
  if (!plain || length != 10 || year < 0 || !(std::chrono::year(year) / month / day).ok()) {
    in.refuse("must be a date as YYYY-MM-DD, but is '" + text + "'");
  }
  return text;
}

ThresholdRule read_rule(const Field& in) {
  std::vector<std::string> keys{"match"};
  for (const Threshold& threshold : kThresholds) keys.emplace_back(threshold.key);
  in.allow_only(keys);
  ThresholdRule rule{words(in.at("match"))};
  for (const auto& [key, member, least] : kThresholds) {
    if (const auto value = in.find(key)) rule.values.emplace_back(member, value->at_least(least));
  }
  if (rule.values.empty()) in.refuse("sets no threshold");
  return rule;
}

Demand read_demand(const Field& in) {
  in.allow_only({"match", "contender", "speedup_over_original", "max_floor_ratio"});
  Demand demand{words(in.at("match"))};
  if (const auto name = in.find("contender")) demand.contender = words(*name);
  if (const auto least = in.find("speedup_over_original")) {
    demand.speedup_over_original = least->positive();
  }
  if (const auto most = in.find("max_floor_ratio")) demand.max_floor_ratio = most->positive();
  if (!demand.speedup_over_original && !demand.max_floor_ratio) in.refuse("demands nothing");
  return demand;
}

Coverage read_coverage(const Field& in) {
  in.allow_only({"match", "device", "backend", "min_ranks", "distinct_gpus"});
  Coverage coverage{words(in.at("match"))};
  if (const auto device = in.find("device")) coverage.device = device->one_of({"cpu", "cuda"});
  if (const auto backend = in.find("backend")) coverage.backend = backend->one_of({"nccl", "gloo"});
  if (const auto distinct = in.find("distinct_gpus")) coverage.distinct_gpus = distinct->flag();
  if (coverage.distinct_gpus) coverage.min_ranks = 2;
  if (const auto ranks = in.find("min_ranks")) coverage.min_ranks = ranks->count();
  if (coverage.device == "cpu" && (coverage.distinct_gpus || coverage.backend == "nccl")) {
    in.refuse("asks for the CPU and for GPUs at once");
  }
  return coverage;
}

Waiver read_waiver(const Field& in) {
  in.allow_only({"match", "reason", "expires", "topics"});
  const std::vector<Topic> waivable{Topic::kMissing, Topic::kTime,   Topic::kMemory,  Topic::kCount,
                                    Topic::kError,   Topic::kDemand, Topic::kCoverage};
  Waiver waiver{words(in.at("match")), words(in.at("reason")), date(in.at("expires")), waivable};
  if (const auto topics = in.find("topics")) {
    std::vector<std::string> names(waivable.size());
    std::transform(waivable.begin(), waivable.end(), names.begin(),
                   [](Topic topic) { return name_of(topic); });
    waiver.topics.clear();
    for (const Field& topic : topics->items()) {
      const auto named = std::find(names.begin(), names.end(), topic.one_of(names));
      waiver.topics.push_back(waivable[named - names.begin()]);
    }
    if (waiver.topics.empty()) topics->refuse("is empty");
  }
  return waiver;
}

template <typename T>
std::vector<T> read_list(const std::optional<Field>& list, T (*read)(const Field&)) {
  std::vector<T> all;
  if (!list) return all;
  if (list->json().size() > kMostRules) {
    list->refuse("has more than " + std::to_string(kMostRules) + " entries");
  }
  for (const Field& item : list->items()) all.push_back(read(item));
  return all;
}

}  // namespace

bool glob_matches(const std::string& glob, const std::string& text) {
  return glob == text || fnmatch(glob.c_str(), text.c_str(), 0) == 0;
}

bool matches(const std::string& glob, const Row& row) {
  return glob_matches(glob, row.utility) || glob_matches(glob, row.id());
}

Thresholds Policy::thresholds_for(const Row& row) const {
  Thresholds found;
  for (const ThresholdRule& rule : thresholds) {
    if (!matches(rule.match, row)) continue;
    for (const auto& [member, value] : rule.values) found.*member = value;
  }
  return found;
}

Policy read_policy(const std::filesystem::path& path) {
  const Json document = read_json(path);
  const Field in(document, path, kPolicySchema);
  in.allow_only(
      {"$schema", "schema", "description", "thresholds", "demands", "coverage", "waivers"});
  return {read_list(in.find("thresholds"), read_rule), read_list(in.find("demands"), read_demand),
          read_list(in.find("coverage"), read_coverage),
          read_list(in.find("waivers"), read_waiver)};
}

}  // namespace assay::bench::gate
