#include "bench/cli/repeat.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <string_view>

#include "bench/supervise/installation.h"

namespace assay::bench {

std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) || std::string_view("_-+./:=,@").find(c) != std::string_view::npos;
  };
  if (!text.empty() && std::all_of(text.begin(), text.end(), is_plain)) return text;
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

std::string repeat_command(const Job& job, const Row& row) {
  // scripts/assay says how it was called.
  const char* program = std::getenv("ASSAY_PROGRAM");
  std::string command = shell_word(program ? program : "assay") + " " + job.command;
  const auto option = [&](const std::string& name, const std::string& value) {
    if (!value.empty()) command += " " + name + " " + shell_word(value);
  };
  if (row.utility != kHarnessUtility) {
    command += " " + shell_word(row.utility);
    option("--case", row.case_key());
  }
  option("--device", row.device);
  if (job.size != Job().size) option("--size", job.size);
  if (row.ranks > 1) option("--ranks", std::to_string(row.ranks));
  option("--backend", row.backend.value_or(""));
  if (row.shared_gpu) command += " --share-gpu";
  if (row.contender == "compiled") command += " --compiled";
  option("--model", job.model);
  option("--originals", job.originals);
  if (job.goldens != installation::goldens()) option("--goldens", job.goldens);
  for (const std::string& candidate : job.candidates) {
    if (row.contender.starts_with("candidate") && candidate.starts_with(row.utility + "=") &&
        candidate.ends_with(row.contender.substr(row.contender.find(':') + 1))) {
      option("--candidate", candidate);
    }
  }
  return command;
}

Job job_of(const Json& environment) {
  Job job{.command = "run", .goldens = installation::goldens()};
  for (const auto& [key, value] : {std::pair("size", &job.size), std::pair("model", &job.model)}) {
    if (environment.value(key, Json()).is_string()) *value = environment.at(key);
  }
  return job;
}

}  // namespace assay::bench
