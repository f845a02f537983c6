#include "bench/supervise/candidate.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

#include "bench/cli/exit.h"
#include "bench/report/files.h"

namespace assay::bench {
namespace {

constexpr std::size_t kLargestSource = std::size_t{64} << 20;

bool is_source(const std::string& name) {
  return name.ends_with(".py") || name.ends_with(".cpp") || name.ends_with(".cu");
}

std::string without_folders(const std::string& target) {
  return target.substr(target.rfind('/') + 1);
}

// The colon before the function, whose name in C++ may have colons of its own.
std::size_t separator(const std::string& target) {
  for (const std::string_view suffix : {".cpp:", ".cu:"}) {
    const std::size_t at = target.rfind(suffix);
    if (at != std::string::npos && target.find('/', at) == std::string::npos) {
      return at + suffix.size() - 1;
    }
  }
  return target.rfind(':');
}

void check_form(const Candidate& candidate) {
  const std::string& target = candidate.target;
  const std::size_t colon = separator(target);
  const std::string place = target.substr(0, colon);
  const bool names_function = colon != std::string::npos && colon > 0 && !target.ends_with(':');
  const bool is_operator = colon == std::string::npos && target.starts_with("torch.ops.");
  const bool is_module = place.find('/') == std::string::npos;
  if (candidate.utility.empty() ||
      !(is_operator || (names_function && (is_source(place) || is_module)))) {
    throw InputError(
        fmt::format("--candidate needs UTILITY=FILE:FUNCTION with a .py, .cpp or .cu file, "
                    "UTILITY=MODULE:FUNCTION or UTILITY=torch.ops.NAMESPACE.OP, but got '{}'",
                    candidate.option));
  }
  if (is_source(place)) read_file(place, kLargestSource);
}

}  // namespace

std::vector<Candidate> candidates_of(const Job& job) {
  std::vector<Candidate> all;
  std::map<std::pair<std::string, std::string>, int> uses;
  for (const std::string& option : job.candidates) {
    const std::size_t equals = option.find('=');
    const Candidate& candidate =
        all.emplace_back(Candidate{option, option.substr(0, equals),
                                   equals == std::string::npos ? "" : option.substr(equals + 1)});
    ++uses[{candidate.utility, without_folders(candidate.target)}];
  }
  for (Candidate& candidate : all) {
    const std::string brief = without_folders(candidate.target);
    candidate.name =
        "candidate:" + (uses[{candidate.utility, brief}] > 1 ? candidate.target : brief);
  }
  return all;
}

void check_candidates(const Job& job) {
  if (job.candidates.empty() && !job.imports.empty()) {
    throw InputError("--import is for the processes of candidates, and there is no --candidate");
  }
  std::set<std::string> seen;
  for (const Candidate& candidate : candidates_of(job)) {
    check_form(candidate);
    if (!seen.insert(candidate.option).second) {
      throw InputError(fmt::format("--candidate {} is given twice", candidate.option));
    }
  }
}

void carry_failures(const Report& earlier, Job& job) {
  const auto failed = std::ranges::count(earlier.checks, Status::kFail, &Check::status);
  if (failed > 0) job.command = "verify";  // Its times would be dropped.
  if (job.max_failures == 0) return;
  job.max_failures -= static_cast<int>(failed);
  if (job.max_failures <= 0 && job.given_up.empty()) job.given_up = kFailedEnough;
}

}  // namespace assay::bench
