#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "bench/cli/commands.h"
#include "bench/cli/judging.h"
#include "bench/report/report.h"
#include "bench/supervise/installation.h"
#include "bench/supervise/launch.h"
#include "bench/supervise/process.h"

namespace assay::bench {
namespace {

constexpr double kLeastMemoryCap = 64 << 20;

struct Options {
  Job job{.goldens = installation::goldens(), .started = now()};
  std::optional<int> ranks, rounds, budget;
  std::string out;
  bool json = false;
  bool no_shrink = false;
};

CLI::App* add_command(CLI::App& app, const char* name, const char* summary, Options& options) {
  CLI::App* command = app.add_subcommand(name, summary);
  command->add_option("NAME", options.job.names, "A utility, a family or a glob (default: all)");
  return command;
}

void add_oracle_options(CLI::App& command, Options& options) {
  Job& job = options.job;
  command.add_option("--originals", job.originals, "The folder with the five original files")
      ->envname("ASSAY_ORIGINALS")
      ->type_name("DIR");
  command.add_option("--goldens", job.goldens, "Goldens other than assay's own")
      ->type_name("DIR")
      ->check(not_empty);
  command.add_option("--timeout", job.timeout, "Seconds that one step may take before it has hung")
      ->check(CLI::Range(1, 86400))
      ->capture_default_str();
}

// Each use takes one word, so that a NAME may follow it.
CLI::Option* add_repeatable(CLI::App& command, const char* name, std::vector<std::string>& values,
                            const char* type, const std::string& summary) {
  return command.add_option(name, values, summary + "; repeatable")
      ->type_name(type)
      ->allow_extra_args(false)
      ->check(not_empty);
}

void add_input_options(CLI::App& command, Job& job) {
  command.option_defaults()->group("Inputs");
  add_repeatable(command, "--shape", job.shapes, "SHAPE",
                 "A workload such as 64x32000, or a sweep such as 1,8x32000");
  add_repeatable(command, "--dtype", job.dtypes, "DTYPE", "The dtype of the workloads");
  command.add_option("--inputs", job.inputs, "A workload of your own tensors, by parameter name")
      ->type_name("FILE.safetensors")
      ->check(not_empty);
  command.add_option("--replay", job.replay, "Check only a failing input that was saved")
      ->type_name("FILE.safetensors")
      ->check(not_empty)
      ->excludes("--case");
  command.option_defaults()->group("Options");
}

void add_candidate_options(CLI::App& command, Options& options) {
  Job& job = options.job;
  command.option_defaults()->group("Candidates");
  add_repeatable(command, "--candidate", job.candidates, "UTILITY=TARGET",
                 "Add FILE.{py,cpp,cu}:FUNCTION, MODULE:FUNCTION or torch.ops.NAMESPACE.OP");
  add_repeatable(command, "--import", job.imports, "MODULE|FILE.py|LIB.so",
                 "Load this before a candidate, to register its operator");
  command
      .add_option(
          "--memory-cap", job.memory_cap,
          "Resident memory for a candidate's process, such as 8GiB (default: 3/4 of what is free)")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description(""))
      ->check([](const std::string& bytes) {
        return std::stod(bytes) < kLeastMemoryCap ? "it is under 64MiB; give a unit, as in 8GiB"
                                                  : "";
      })
      ->type_name("SIZE");
  command
      .add_option("--max-failures", job.max_failures,
                  "Skip the rest of a candidate's cases after this many have failed")
      ->check(CLI::Range(1, 1'000'000));
  command
      .add_option("--failures", job.failures,
                  "Where shrunk inputs go (default: assay-failures, beside --out)")
      ->type_name("DIR")
      ->check(not_empty);
  command.add_flag("--no-shrink", options.no_shrink, "Neither shrink nor save a failing input")
      ->excludes("--failures");
  command.option_defaults()->group("Options");
}

void add_run_options(CLI::App& command, Options& options) {
  Job& job = options.job;
  add_oracle_options(command, options);
  command.add_option("--out", options.out, "Write the report")
      ->type_name("FILE.json")
      ->check(not_empty);
  command
      .add_option("--deadline", job.deadline, "Skip what is left after so many seconds, and exit 3")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 1e7).description(""))
      ->check([](const std::string& text) { return std::stod(text) > 0 ? "" : "it is no number"; });
  command.add_option("--device", job.device, "auto is cuda where there is a GPU")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
      ->capture_default_str();
  command.add_option("--size", job.size, "The size of the workloads")
      ->check(CLI::IsMember({"small", "full"}))
      ->capture_default_str();
  command.add_option("--ranks", options.ranks, "Processes for the distributed cases (default: 1)")
      ->check(CLI::Range(1, 1024));
  command.add_option("--backend", job.backend, "Default: nccl on GPUs, gloo on CPUs")
      ->check(CLI::IsMember({"nccl", "gloo"}));
  command.add_flag("--share-gpu", job.share_gpu, "Allow several ranks on one GPU");
  command.add_option("--model", job.model, "Add cases from a Hugging Face causal model")
      ->type_name("NAME_OR_DIR")
      ->check(not_empty);
  command.add_option("--case", job.cases, "Only the cases with this name or glob; repeatable")
      ->allow_extra_args(false);
  command.add_flag("--compiled", job.compiled, "Add torch.compile of the original to workloads");
  command.add_flag("--peers", job.peers,
                   "Add that, and other projects' kernels that are installed");
  add_input_options(command, job);
  add_candidate_options(command, options);
}

ExitCode dispatch(Options options) {
  Job& job = options.job;
  if (job.command == "list") return list_command(job, options.json);
  if (job.command == "record") return record_command(job, options.ranks);

  job.rounds = options.rounds.value_or(job.rounds);
  if (!options.rounds) job.budget = options.budget.value_or(job.size == "full" ? 60 : 12);
  if (job.failures.empty() && !options.no_shrink) {
    job.failures = std::filesystem::path(options.out).parent_path() / "assay-failures";
  }
  job.ranks = options.ranks.value_or(1);
  if (const auto place = torchrun_place()) {
    if (options.ranks.value_or(place->world) != place->world) {
      throw InputError(
          fmt::format("--ranks is {}, but torchrun started {} ranks", job.ranks, place->world));
    }
    if (job.processes > 1) {
      throw InputError(
          "--processes must start the ranks again: use --ranks, not your own torchrun");
    }
    if (place->rank != 0) become_worker();
    job.ranks = place->world;
    job.external = true;
  }
  return run_command(job, options.out);
}

int run_program(int argc, char** argv) {
  Options options;
  CLI::App app("Proves training utilities right, and measures them.", "assay");
  app.set_version_flag("--version", ASSAY_VERSION);
  app.require_subcommand(0, 1);

  CLI::App* run = add_command(app, "run", "Verify, time, and measure memory", options);
  add_run_options(*run, options);
  run->add_option("--rounds", options.rounds,
                  "Exactly so many rounds of timing (default: 7, and more while they are noisy)")
      ->check(CLI::Range(1, 1000));
  run->add_option(
         "--budget", options.budget,
         "Seconds for timing one utility, if it is noisy (default: 12, or 60 at full size)")
      ->check(CLI::Range(0, 86400))
      ->excludes("--rounds");
  run->add_option("--processes", options.job.processes,
                  "Time each workload in so many new processes, which share the rounds")
      ->check(CLI::Range(1, kMostProcesses))
      ->capture_default_str();
  add_run_options(*add_command(app, "verify", "Verify only", options), options);
  add_command(app, "list", "Show the catalog", options)
      ->add_flag("--json", options.json, "As an array of objects");
  CLI::App* record = add_command(app, "record", "Write the goldens from the originals", options);
  add_oracle_options(*record, options);
  record->add_flag("--check", options.job.check, "Write nothing: check that they still agree");
  record->add_option("--ranks", options.ranks, "Of the distributed cases, only this world size")
      ->check(CLI::Range(1, kLargestRecordedWorld));
  Judging judging(app);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kPassed : kBadInput;
  }
  if (app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kBadInput;
  }
  options.job.command = app.get_subcommands().front()->get_name();
  if (const auto code = judging.run(options.job.command)) return *code;
  watch_for_interrupts();
  return dispatch(std::move(options));
}

}  // namespace
}  // namespace assay::bench

int main(int argc, char** argv) {
  using namespace assay::bench;
  try {
    const int code = run_program(argc, argv);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      throw InputError("cannot write to standard output");
    }
    return code;
  } catch (const Interrupted& interrupt) {
    std::fputs("assay: interrupted; nothing was written\n", stderr);
    return 128 + interrupt.signal;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "assay: %s\n", error.what());
    return kBadInput;
  }
}
