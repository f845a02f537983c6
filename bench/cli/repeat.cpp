#include "bench/cli/repeat.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <string_view>

#include "bench/supervise/candidate.h"
#include "bench/supervise/installation.h"

namespace assay::bench {
namespace {

template <typename T>
void read_if_present(const Json& environment, const char* key, T& value) {
  try {
    value = environment.at(key).get<T>();
  } catch (const Json::exception&) {
    return;
  }
}

}  // namespace

std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) || std::string_view("_-+./:=,@").find(c) != std::string_view::npos;
  };
  if (!text.empty() && std::all_of(text.begin(), text.end(), is_plain)) return text;
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

std::string repeat_command(const Job& job, const Row& row, bool whole_utility) {
  // scripts/assay says how it was called.
  const char* program = std::getenv("ASSAY_PROGRAM");
  std::string command =
      shell_word(program ? program : "assay") + " " + (job.replay.empty() ? job.command : "verify");
  const auto option = [&](const std::string& name, const std::string& value) {
    if (!value.empty()) command += " " + name + " " + shell_word(value);
  };
  const auto options = [&](const std::string& name, const std::vector<std::string>& values) {
    for (const std::string& value : values) option(name, value);
  };
  if (row.utility != kHarnessUtility) {
    // The job's patterns may be those of other utilities.
    if (!whole_utility || job.cases.empty()) {
      command += " " + shell_word(row.utility);
    } else {
      for (const std::string& name : job.names) command += " " + shell_word(name);
    }
    if (job.replay.empty())
      options("--case", whole_utility ? job.cases : std::vector{row.case_key()});
  }
  option("--replay", job.replay);
  if (row.is_on_hardware()) option("--device", row.device);
  if (job.size != Job().size) option("--size", job.size);
  if (row.ranks > 1) option("--ranks", std::to_string(row.ranks));
  if (job.processes > 1 && job.replay.empty()) option("--processes", std::to_string(job.processes));
  option("--backend", row.backend.value_or(""));
  if (row.shared_gpu) command += " --share-gpu";
  if (row.contender == "compiled") command += " --compiled";
  if (row.contender.starts_with("peer:")) command += " --peers";
  option("--model", job.model);
  option("--originals", job.originals);
  if (job.goldens != installation::goldens()) option("--goldens", job.goldens);
  options("--shape", job.shapes);
  options("--dtype", job.dtypes);
  option("--inputs", job.inputs);
  if (job.timeout != Job().timeout) option("--timeout", fmt::format("{:g}", job.timeout));
  for (const Candidate& candidate : candidates_of(job)) {
    if (candidate.utility != row.utility || candidate.name != row.contender) continue;
    if (job.memory_cap > 0) option("--memory-cap", fmt::format("{}MiB", job.memory_cap >> 20));
    options("--import", job.imports);
    option("--candidate", candidate.option);
  }
  return command;
}

Job job_of(const Json& environment) {
  Job job{.command = "run", .goldens = installation::goldens()};
  std::string command;
  read_if_present(environment, "command", command);
  // It is the one word that repeat_command does not quote.
  if (command == "verify") job.command = command;
  read_if_present(environment, "size", job.size);
  read_if_present(environment, "ranks", job.ranks);
  read_if_present(environment, "processes", job.processes);
  read_if_present(environment, "model", job.model);
  read_if_present(environment, "originals_folder", job.originals);
  read_if_present(environment, "candidates", job.candidates);
  read_if_present(environment, "imports", job.imports);
  read_if_present(environment, "shapes", job.shapes);
  read_if_present(environment, "dtypes", job.dtypes);
  read_if_present(environment, "inputs", job.inputs);
  read_if_present(environment, "replay", job.replay);
  return job;
}

}  // namespace assay::bench
