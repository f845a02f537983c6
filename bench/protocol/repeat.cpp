#include "bench/protocol/repeat.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <string_view>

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

std::string repeat_command(const Options& asked, const Row& row, bool whole_utility) {
  // scripts/assay says how it was called.
  const char* program = std::getenv("ASSAY_PROGRAM");
  const bool times = asked.times && asked.replay.empty();
  std::string command = shell_word(program ? program : "assay") + " " + (times ? "run" : "verify");
  const auto option = [&](const std::string& name, const std::string& value) {
    if (!value.empty()) command += " " + name + " " + shell_word(value);
  };
  const auto options = [&](const std::string& name, const std::vector<std::string>& values) {
    for (const std::string& value : values) option(name, value);
  };
  if (row.utility != kHarnessUtility) {
    // The patterns and the saved inputs may be those of other utilities.
    if ((!whole_utility || asked.cases.empty()) && asked.replay.size() < 2) {
      command += " " + shell_word(row.utility);
    } else {
      for (const std::string& name : asked.names) command += " " + shell_word(name);
    }
    if (asked.replay.empty())
      options("--case", whole_utility ? asked.cases : std::vector{row.case_key()});
  }
  option("--catalog", asked.catalog);
  options("--replay", asked.replay);
  if (row.case_name.starts_with(kDrawnCase) && asked.replay.empty())
    option("--seed", std::to_string(asked.seed));
  if (row.is_on_hardware()) option("--device", row.device);
  if (asked.size != Options().size) option("--size", asked.size);
  if (row.ranks > 1) option("--ranks", std::to_string(row.ranks));
  if (asked.processes > 1 && times) option("--processes", std::to_string(asked.processes));
  option("--backend", row.backend.value_or(""));
  if (row.shared_gpu) command += " --share-gpu";
  if (row.contender == "compiled") command += " --compiled";
  if (row.contender.starts_with("peer:")) command += " --peers";
  option("--model", asked.model);
  option("--originals", asked.originals);
  option("--goldens", asked.goldens);
  options("--shape", asked.shapes);
  options("--dtype", asked.dtypes);
  option("--inputs", asked.inputs);
  if (asked.timeout != Options().timeout) option("--timeout", fmt::format("{:g}", asked.timeout));
  for (const Candidate& candidate : candidates_of(asked.candidates)) {
    if (candidate.utility != row.utility || candidate.name != row.contender) continue;
    if (asked.memory_cap > 0) option("--memory-cap", fmt::format("{}MiB", asked.memory_cap >> 20));
    options("--import", asked.imports);
    option("--candidate", candidate.option);
    for (const Candidate& older : candidates_of(asked.against.candidates)) {
      if (times && older.utility == row.utility) option("--against-candidate", older.option);
    }
  }
  if (times) option("--against", asked.against.folder);
  if (times) option("--against-commit", asked.against.commit);
  return command;
}

}  // namespace assay::bench
