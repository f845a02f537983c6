#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <random>

#include "bench/cli/commands.h"
#include "bench/cli/judging.h"
#include "bench/supervise/workers.h"

namespace assay::bench {
namespace {

constexpr double kLeastMemoryCap = 64 << 20;

// The command line, with what only this file needs.
struct Typed {
  Options options;
  std::optional<int> ranks, rounds, budget;
  std::string out, policy;
  bool json = false, no_shrink = false, check = false, verbose = false;
};

CLI::App* add_command(CLI::App& app, const char* name, const char* summary, Typed& typed) {
  CLI::App* command = app.add_subcommand(name, summary);
  command->add_option("NAME", typed.options.names, "A utility, a family or a glob (default: all)");
  command->add_option("--catalog", typed.options.catalog, "Your own operators, in place of assay's")
      ->type_name("FILE.py|MODULE")
      ->check(not_empty);
  return command;
}

void add_oracle_options(CLI::App& command, Typed& typed) {
  Options& options = typed.options;
  command.add_option("--originals", options.originals, "The folder with the five original files")
      ->envname("ASSAY_ORIGINALS")
      ->type_name("DIR");
  command.add_option("--goldens", options.goldens, "Goldens other than the catalog's own")
      ->type_name("DIR")
      ->check(not_empty);
  command
      .add_option("--timeout", options.timeout, "Seconds that one step may take before it has hung")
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

void add_input_options(CLI::App& command, Options& options) {
  command.option_defaults()->group("Inputs");
  add_repeatable(command, "--shape", options.shapes, "SHAPE",
                 "A workload such as 64x32000, or a sweep such as 1,8x32000");
  add_repeatable(command, "--dtype", options.dtypes, "DTYPE", "The dtype of the workloads");
  command
      .add_option("--inputs", options.inputs, "A workload of your own tensors, by parameter name")
      ->type_name("FILE.safetensors")
      ->check(not_empty);
  add_repeatable(command, "--replay", options.replay, "FILE.safetensors...",
                 "Check only failing inputs that were saved")
      ->excludes("--case");
  command.option_defaults()->group("Options");
}

void add_candidate_options(CLI::App& command, Typed& typed) {
  Options& options = typed.options;
  command.option_defaults()->group("Candidates");
  add_repeatable(command, "--candidate", options.candidates, "UTILITY=TARGET",
                 "Add FILE.{py,cpp,cu}:FUNCTION, MODULE:FUNCTION or torch.ops.NAMESPACE.OP");
  add_repeatable(command, "--import", options.imports, "MODULE|FILE.py|LIB.so",
                 "Load this before a candidate, to register its operator");
  command
      .add_option(
          "--memory-cap", options.memory_cap,
          "Resident memory for a candidate's process, such as 8GiB (default: 3/4 of what is free)")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description(""))
      ->check([](const std::string& bytes) {
        return std::stod(bytes) < kLeastMemoryCap ? "it is under 64MiB; give a unit, as in 8GiB"
                                                  : "";
      })
      ->type_name("SIZE");
  command
      .add_option("--max-failures", options.max_failures,
                  "Skip the rest of a candidate's cases after this many have failed")
      ->check(CLI::Range(1, 1'000'000));
  command
      .add_option("--failures", options.failures,
                  "Where shrunk inputs go (default: assay-failures, beside --out)")
      ->type_name("DIR")
      ->check(not_empty);
  command.add_flag("--no-shrink", typed.no_shrink, "Neither shrink nor save a failing input")
      ->excludes("--failures");
  command.option_defaults()->group("Options");
}

void add_run_options(CLI::App& command, Typed& typed) {
  Options& options = typed.options;
  add_oracle_options(command, typed);
  command.add_option("--out", typed.out, "Write the report")
      ->type_name("FILE.json")
      ->check(not_empty);
  command.add_flag("-v,--verbose", typed.verbose, "Show every utility and contender");
  command
      .add_option("--deadline", options.deadline,
                  "Skip what is left after so many seconds, and exit 3")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 1e7).description(""))
      ->check([](const std::string& text) { return std::stod(text) > 0 ? "" : "it is no number"; });
  command.add_option("--device", options.device, "auto is cuda where there is a GPU")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
      ->capture_default_str();
  command.add_option("--size", options.size, "The size of the workloads")
      ->check(CLI::IsMember({"small", "full"}))
      ->capture_default_str();
  command.add_option("--ranks", typed.ranks, "Processes for the distributed cases (default: 1)")
      ->check(CLI::Range(1, 1024));
  command.add_option("--backend", options.backend, "Default: nccl on GPUs, gloo on CPUs")
      ->check(CLI::IsMember({"nccl", "gloo"}));
  command.add_flag("--share-gpu", options.share_gpu, "Allow several ranks on one GPU");
  command.add_option("--model", options.model, "Add cases from a Hugging Face causal model")
      ->type_name("NAME_OR_DIR")
      ->check(not_empty);
  command.add_option("--case", options.cases, "Only the cases with this name or glob; repeatable")
      ->allow_extra_args(false);
  command.add_option("--seed", options.seed, "Of the drawn cases (default: a new one)");
  command.add_flag("--compiled", options.compiled,
                   "Add torch.compile of the original to workloads");
  command.add_flag("--peers", options.peers,
                   "Add that, and other projects' kernels that are installed");
  add_input_options(command, options);
  add_candidate_options(command, typed);
}

void add_pairing_options(CLI::App& run, Typed& typed) {
  Against& against = typed.options.against;
  run.option_defaults()->group("Paired timing");
  run.add_option("--against", against.folder,
                 "Take turns with the torch_assay, or your older checkout, in this folder")
      ->type_name("DIR")
      ->check(not_empty)
      ->excludes("--replay");
  run.add_option("--against-commit", against.commit,
                 "The same with this commit, which is built once")
      ->type_name("REV")
      ->check(not_empty)
      ->excludes("--against", "--replay");
  add_repeatable(run, "--against-candidate", against.candidates, "UTILITY=TARGET",
                 "An older version of that utility's candidate")
      ->excludes("--replay");
  run.add_option("--policy", typed.policy, "Add pairs until rows are decided by its thresholds")
      ->type_name("FILE")
      ->check(not_empty);
}

ExitCode dispatch(const std::string& command, const Typed& typed) {
  Job job{typed.options};
  Options& options = job.options;
  if (command == "list") {
    job.step = Step::kList;
    return list_command(job, typed.json);
  }
  if (command == "record") {
    job.step = typed.check ? Step::kCheckGoldens : Step::kRecord;
    return record_command(job, typed.ranks);
  }

  // The shell's glob gives the further files as names.
  std::erase_if(options.names, [&](const std::string& name) {
    const bool is_file = !options.replay.empty() && name.ends_with(".safetensors");
    if (is_file) options.replay.push_back(name);
    return is_file;
  });
  options.times = command == "run";
  job.step = options.times ? Step::kRun : Step::kVerify;
  if (options.deadline) job.ends_at = now() + *options.deadline;
  options.rounds = typed.rounds.value_or(options.rounds);
  // Further rounds serve a gate, a ranking, or a figure to quote. A paired run's gate has the
  // pairs.
  const bool is_a_glance = typed.out.empty() && options.candidates.empty();
  const int for_size = options.size == "full" ? 60 : is_a_glance ? 0 : 12;
  const int budget = options.against.is_given() ? 0 : for_size;
  if (!typed.rounds) options.budget = typed.budget.value_or(budget);
  if (options.failures.empty() && !typed.no_shrink) {
    options.failures = std::filesystem::path(typed.out).parent_path() / "assay-failures";
  }
  options.ranks = typed.ranks.value_or(1);
  if (const auto place = torchrun_place()) {
    if (typed.ranks.value_or(place->world) != place->world) {
      throw InputError(
          fmt::format("--ranks is {}, but torchrun started {} ranks", options.ranks, place->world));
    }
    if (options.processes > 1 || options.against.is_given()) {
      throw InputError(
          "--processes and --against must start the ranks again: use --ranks, not your own "
          "torchrun");
    }
    if (place->rank != 0) become_worker();
    options.ranks = place->world;
    job.external = true;
  }
  return run_command(job, typed.out, typed.policy, typed.verbose);
}

int run_program(int argc, char** argv) {
  Typed typed;
  typed.options.seed = std::random_device()();
  CLI::App app("Proves training utilities right, and measures them.", "assay");
  app.set_version_flag("--version", ASSAY_VERSION);
  app.require_subcommand(0, 1);
  app.footer(
      "`assay nightly` runs, gates and renders in one. In a checkout, it is scripts/nightly.");

  CLI::App* run = add_command(app, "run", "Verify, time, and measure memory", typed);
  add_run_options(*run, typed);
  run->add_option("--rounds", typed.rounds,
                  "Exactly so many rounds of timing (default: 7, and more while they are noisy)")
      ->check(CLI::Range(1, 1000));
  run->add_option(
         "--budget", typed.budget,
         "Seconds for timing one utility, if it is noisy (default: 60 at full size, or else 12 "
         "with --out or --candidate)")
      ->check(CLI::Range(0, 86400))
      ->excludes("--rounds");
  run->add_option("--processes", typed.options.processes,
                  "Time each workload in so many new processes, which share the rounds")
      ->check(CLI::Range(1, kMostProcesses))
      ->capture_default_str();
  add_pairing_options(*run, typed);
  add_run_options(*add_command(app, "verify", "Verify only", typed), typed);
  add_command(app, "list", "Show the catalog", typed)
      ->add_flag("--json", typed.json, "As an array of objects");
  CLI::App* record =
      add_command(app, "record", "Write the goldens from the originals or references", typed);
  add_oracle_options(*record, typed);
  record->add_flag("--check", typed.check, "Write nothing: check that they still agree");
  record->add_option("--ranks", typed.ranks, "Of the distributed cases, only this world size")
      ->check(CLI::Range(1, kLargestRecordedWorld));
  Judging judging(app);
  for (const char* name : {"gate", "render"}) {
    app.get_subcommand(name)
        ->add_option("--catalog", typed.options.catalog, "Not needed: a report is judged by itself")
        ->type_name("FILE.py|MODULE");
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kPassed : kBadInput;
  }
  if (app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kBadInput;
  }
  const std::string command = app.get_subcommands().front()->get_name();
  if (const auto code = judging.run(command)) return *code;
  watch_for_interrupts();
  return dispatch(command, typed);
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
