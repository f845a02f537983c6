#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "bench/gate/verdict.h"

// What a release must meet. reports/policy.schema.json describes each field.
namespace assay::bench::gate {

inline constexpr char kPolicySchema[] = "assay.policy/1";
inline constexpr std::size_t kMostRules = 1000;  // In each list.

// As in a shell, but `*` matches a slash too.
bool glob_matches(const std::string& glob, const std::string& text);
// Whether the glob matches the row's id or its utility.
bool matches(const std::string& glob, const Row& row);

struct Thresholds {
  double time_percent = 10;
  double memory_percent = 5;
  double memory_bytes = 1 << 20;
  double error_factor = 2;
  double error_share_of_bound = 0.5;
};

// Replaces the thresholds that it names, for the rows that it matches.
struct ThresholdRule {
  std::string match;
  std::vector<std::pair<double Thresholds::*, double>> values;
};

// What each matching row of one contender must reach, whatever the baseline did.
struct Demand {
  std::string match;
  std::string contender = "tuned";
  std::optional<double> speedup_over_original;
  std::optional<double> max_floor_ratio;
};

// Where each matching utility must have passed.
struct Coverage {
  std::string match;
  std::optional<std::string> device;
  std::optional<std::string> backend;
  int min_ranks = 1;
  bool distinct_gpus = false;
};

struct Waiver {
  std::string match;
  std::string reason;
  std::string expires;        // The last day on which it holds, as YYYY-MM-DD in UTC.
  std::vector<Topic> topics;  // What it excuses.
};

// As constructed, it is the default policy.
struct Policy {
  std::vector<ThresholdRule> thresholds;
  std::vector<Demand> demands;
  std::vector<Coverage> coverage;
  std::vector<Waiver> waivers;

  // A later rule overrides an earlier one.
  Thresholds thresholds_for(const Row& row) const;
};

// Throws InputError with the place and the cause, for an unknown key too.
Policy read_policy(const std::filesystem::path& path);

}  // namespace assay::bench::gate
