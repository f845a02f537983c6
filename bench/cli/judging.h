#pragma once

#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <optional>
#include <string>

#include "bench/gate/gate.h"
#include "bench/render/render.h"

// All in a header, because each file that includes CLI11 is slow to compile.
namespace assay::bench {

// Refuses an empty value, which is what an unset shell variable gives.
inline std::string not_empty(const std::string& text) { return text.empty() ? "it is empty" : ""; }

// `gate` and `render`, which read reports and start no worker. `app` parses into this object.
class Judging {
 public:
  explicit Judging(CLI::App& app) {
    CLI::App& gate = *app.add_subcommand("gate", "Judge a report against a baseline and a policy");
    add_file(gate, "NEW", gate_.report, "The report to judge")->required();
    CLI::App& against =
        *gate.add_option_group("Baseline", "A paired run needs neither")->require_option(-1);
    add_file(against, "--baseline", gate_.baseline, "The last accepted report");
    against.add_flag("--no-baseline", gate_.no_baseline, "Judge only the checks and the policy");
    add_file(gate, "--policy", gate_.policy, "Thresholds, demands, coverage and waivers");
    add_file(gate, "--out", gate_.out, "Write the verdict as JSON");

    CLI::App& render = *app.add_subcommand("render", "Write reports for people or for CI");
    add_file(render, "REPORT", render_.reports, "The newest is shown, and others give trends")
        ->required();
    render.add_option("--format", render_.format)
        ->check(CLI::IsMember(render::formats()))
        ->required();
    add_file(render, "--out", render_.out, "The file to write")->required();
    add_file(render, "--baseline", render_.baseline, "The verdict compares with this report");
    add_file(render, "--policy", render_.policy, "The verdict's policy");
  }
  Judging(const Judging&) = delete;
  Judging& operator=(const Judging&) = delete;

  // Nothing for any other command.
  std::optional<ExitCode> run(const std::string& command) const {
    if (command != "gate" && command != "render") return std::nullopt;
    // Destroying a JSON document allocates, so unwinding from bad_alloc would abort.
    std::set_new_handler([] {
      std::fputs("assay: out of memory; the reports are too large for this machine\n", stderr);
      std::_Exit(kBadInput);
    });
    return command == "gate" ? gate::gate_command(gate_) : render::render_command(render_);
  }

 private:
  template <typename Paths>
  static CLI::Option* add_file(CLI::App& command, const char* name, Paths& paths,
                               const char* summary) {
    return command.add_option(name, paths, summary)->type_name("FILE")->check(not_empty);
  }

  gate::Request gate_;
  render::Request render_;
};

}  // namespace assay::bench
