#include "bench/protocol/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

#include "bench/report/exit.h"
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

template <typename Some, typename Visit>
void described_fields(Some& options, Visit visit) {
  visit("catalog", options.catalog);
  visit("names", options.names);
  visit("cases", options.cases);
  visit("with_peers", options.peers);
  visit("seed", options.seed);
  visit("size", options.size);
  visit("ranks", options.ranks);
  visit("processes", options.processes);
  visit("deadline", options.deadline);
  visit("model", options.model);
  visit("originals_folder", options.originals);
  visit("candidates", options.candidates);
  visit("imports", options.imports);
  visit("shapes", options.shapes);
  visit("dtypes", options.dtypes);
  visit("inputs", options.inputs);
  visit("replays", options.replay);
  visit("against", options.against.folder);
  visit("against_commit", options.against.commit);
  visit("against_candidates", options.against.candidates);
}

}  // namespace

std::vector<Candidate> candidates_of(const std::vector<std::string>& options) {
  std::vector<Candidate> all;
  std::map<std::pair<std::string, std::string>, int> uses;
  for (const std::string& option : options) {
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

void check_candidates(const Options& options) {
  if (options.candidates.empty() && !options.imports.empty()) {
    throw InputError("--import is for the processes of candidates, and there is no --candidate");
  }
  std::set<std::string> seen, utilities;
  for (const Candidate& candidate : candidates_of(options.candidates)) {
    check_form(candidate);
    utilities.insert(candidate.utility);
    if (!seen.insert(candidate.option).second) {
      throw InputError(fmt::format("--candidate {} is given twice", candidate.option));
    }
  }
  for (const Candidate& older : candidates_of(options.against.candidates)) {
    check_form(older);
    if (utilities.erase(older.utility) > 0) continue;
    throw InputError(fmt::format(
        "--against-candidate needs a --candidate for {}, and is given once for it", older.utility));
  }
}

Json describe(const Options& options) {
  Json out{{"command", options.times ? "run" : "verify"},
           {"originals", options.originals.empty() ? "goldens" : "live"},
           {"replay", options.replay.empty() ? Json() : Json(options.replay.front())}};
  described_fields(options, [&](const char* key, const auto& value) {
    Json& described = out[key] = value;
    if (described.is_string() && described.get<std::string>().empty()) described = nullptr;
  });
  return out;
}

Options options_of(const Json& environment) {
  Options options{.times = !environment.contains("command") || environment["command"] != "verify"};
  described_fields(options, [&]<typename T>(const char* key, T& value) {
    try {
      value = environment.at(key).get<T>();
    } catch (const Json::exception&) {
      return;
    }
  });
  if (options.replay.empty() && environment.contains("replay") &&
      environment["replay"].is_string()) {
    options.replay = {environment["replay"]};
  }
  return options;
}

std::vector<std::string> narrowing_of(const Json& environment) {
  const Options asked = options_of(environment);
  std::vector<std::string> sentences;
  const auto add = [&](bool is_given, const char* option, const char* left_out) {
    if (is_given)
      sentences.push_back(fmt::format("The run was narrowed by {}: {}.", option, left_out));
  };
  add(!asked.names.empty(), "names (NAME)", "other utilities were left out");
  add(!asked.cases.empty(), "--case", "other cases were left out, and may fail");
  add(!asked.replay.empty(), "--replay", "only saved inputs were checked");
  add(!asked.shapes.empty(), "--shape", "the usual workloads were left out");
  add(!asked.dtypes.empty(), "--dtype", "workloads of other dtypes were left out");
  add(!asked.inputs.empty(), "--inputs", "the usual workloads were left out");
  return sentences;
}

}  // namespace assay::bench
