#include <sys/prctl.h>

#include <csignal>

#include "bench/worker/heap.h"
#include "bench/worker/measure/affinity.h"
#include "bench/worker/plan.h"
#include "bench/worker/run.h"
#include "bench/worker/verify/recording.h"

namespace assay::bench {
namespace {

Json as_json(const py::object& value) {
  return Json::parse(text_of(import("json").attr("dumps")(value)));
}

void list(Channel& channel) {
  const py::module_ selection = import("assay_worker.selection");
  Json records = Json::array();
  for (const py::handle record : selection.attr("records")(channel.job().options.names)) {
    records.push_back(as_json(selection.attr("describe")(record)));
  }
  channel.send(event::Listed{records});
}

void announce(const Worker& worker, const Plan& plan) {
  const Options& options = worker.job.options;
  std::vector<std::string> targets;
  for (const Candidate& candidate : candidates_of(options.candidates))
    targets.push_back(candidate.target);
  event::Planned planned{.dropped = plan.dropped};
  planned.environment =
      as_json(import("assay_worker.machine").attr("describe")(worker.job.grouped, targets));
  planned.environment["retired"] = plan.retired;
  planned.environment["families"] = plan.families;
  if (worker.job.records()) {
    planned.environment["goldens"] =
        text_of(import("assay_worker.goldens").attr("folder")(options.goldens));
  }
  planned.environment.update({{"assay", ASSAY_VERSION},
                              {"device", worker.device.type()},
                              {"gpu", worker.device.gpu_name()}});
  for (const Task& task : plan.grouped) {
    for (const Contender& contender : task.contenders) planned.grouped.push_back(contender.row);
  }
  for (const Task& task : plan.tasks) {
    if (planned.tasks.empty() || planned.tasks.back().name != task.name)
      planned.tasks.push_back({task.name, {}, task.spec.excuse.value_or("")});
    for (const Contender& contender : task.contenders)
      planned.tasks.back().rows.push_back(contender.row);
  }
  worker.send(planned);
}

void work(Ranks& ranks, bool& started) {
  const Job& job = ranks.channel().job();
  if (!job.old_checkout.empty()) {
    import("assay_worker.other_checkout").attr("use")(job.checkout, job.old_checkout);
  }
  import("assay_worker.catalog").attr("choose")(job.options.catalog);
  if (job.step == Step::kList) return list(ranks.channel());

  Device device(job, ranks.rank());
  if (job.grouped && device.is_cpu()) pin_rank(job, ranks.rank());
  if (job.grouped) {
    // Torch knows which devices a backend serves, unless the device is not its own.
    const std::string served = device.torch().is_privateuseone() ? device.type() + ":" : "";
    ranks.form_group(served + device.backend());
  }
  const Worker worker{job, ranks, device};
  Plan plan = make_plan(worker);
  import("assay_worker.garbage").attr("freeze_all")();
  if (job.step == Step::kTakeTurns) {
    started = true;
    take_turns(worker, plan.tasks);
  }
  Goldens goldens(job, ranks.rank());
  if (job.records()) {
    group_by_utility(job, plan.tasks);
  } else {
    for (const Task& task : plan.tasks) goldens.find(task);
    for (const Task& task : plan.grouped) goldens.find(task);
  }
  announce(worker, plan);
  started = true;
  if (!job.records()) return run(worker, plan.tasks, goldens);
  const ThreadsApart apart(worker.device);
  record(worker, plan.tasks, goldens);
}

int serve(bool grouped) {
  // Never destroyed: that would wait on peers that may be gone.
  static Ranks& ranks = *new Ranks(grouped);
  Channel& channel = ranks.channel();
  bool started = false;
  try {
    work(ranks, started);
    ranks.barrier();
    channel.send(event::Bye());
    return kPassed;
  } catch (const InputError& error) {
    channel.send(event::Refused{error.what()});
  } catch (const py::error_already_set& error) {
    if (is_input_error(error)) {
      channel.send(event::Refused{text_of(error.value())});
    } else {
      channel.send(event::Broken{started ? describe(error) : error.what()});
    }
  } catch (const std::exception& error) {
    channel.send(event::Broken{error.what()});
  }
  return kFailed;
}

// If the loader had not found it, it would only have warned, and all memory would read as 0.
void require_own_malloc() {
  const std::int64_t before = large_heap_allocations();
  void* volatile block = std::malloc(1 << 20);
  std::free(block);
  if (large_heap_allocations() == before)
    throw std::runtime_error("libassay_preload.so is not preloaded");
}

// With --grouped it is a rank that has peers to meet, and with --fork-server it forks other
// workers.
int start() {
  prctl(PR_SET_NAME, "assay-worker");
  for (const int signal : {SIGINT, SIGPIPE, SIGXFSZ})
    std::signal(signal, SIG_DFL);  // Not Python's.
  require_own_malloc();
  const py::list arguments = import("sys").attr("argv");
  import("sys").attr("argv") = std::vector{"assay"};
  bool grouped = arguments.size() > 1;
  if (arguments.size() > 2 && text_of(arguments[1]) == kForkServerFlag) {
    grouped = import("assay_worker.fork_server").attr("serve")(py::int_(arguments[2])).cast<bool>();
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // A fork clears it.
  }
  if (const char* folder = std::getenv(kLibraryVariable)) {
    import("assay_worker.other_build")
        .attr("use")(py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(folder)));
  }
  const int status = serve(grouped);
  import("atexit").attr("_run_exitfuncs")();
  for (const char* stream : {"stdout", "stderr"}) import("sys").attr(stream).attr("flush")();
  std::fflush(nullptr);
  return status;
}

}  // namespace
}  // namespace assay::bench

// assay_worker/__main__.py calls it. Python is never finalised, since ranks' peers may be gone.
extern "C" [[noreturn, gnu::visibility("default")]] void assay_worker_main() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    std::_Exit(assay::bench::start());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "assay-worker: %s\n", error.what());
    std::_Exit(assay::bench::kBadInput);
  }
}
