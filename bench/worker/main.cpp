#include <sys/prctl.h>

#include <csignal>

#include "bench/measure/seating.h"
#include "bench/supervise/installation.h"
#include "bench/supervise/nursery.h"
#include "bench/verify/record.h"
#include "bench/worker/environment.h"
#include "bench/worker/plan.h"
#include "bench/worker/run.h"
#include "reference/interpreter.h"

namespace assay::bench {
namespace {

void list(Channel& channel) {
  const py::module_ selection = import("assay_catalog.selection");
  Json records = Json::array();
  for (const py::handle record : selection.attr("records")(channel.job().names)) {
    const py::object text = import("json").attr("dumps")(selection.attr("describe")(record));
    records.push_back(Json::parse(text_of(text)));
  }
  channel.send("catalog", {{"records", records}});
}

void announce(const Worker& worker, const Plan& plan) {
  Json planned = Json::array(), grouped = Json::array();
  for (const Task& task : plan.grouped) {
    for (const Contender& contender : task.contenders) grouped.push_back(contender.row);
  }
  for (const Task& task : plan.tasks) {
    if (planned.empty() || planned.back()["name"] != task.name) {
      planned.push_back({{"name", task.name}, {"rows", Json::array()}});
    }
    for (const Contender& contender : task.contenders) {
      planned.back()["rows"].push_back(contender.row);
    }
  }
  worker.ranks.channel().send(
      "plan",
      {{"environment", describe_environment(worker)}, {"tasks", planned}, {"grouped", grouped}});
}

void work(Ranks& ranks, bool& started) {
  const Job& job = ranks.channel().job();
  if (job.command == "list") return list(ranks.channel());

  Device device(job, ranks.rank());
  if (job.grouped && device.is_cpu()) seat_rank(job, ranks.rank());
  if (job.grouped) {
    // Torch knows which devices a backend serves, unless the device is not its own.
    const std::string served = device.torch().is_privateuseone() ? device.type() + ":" : "";
    ranks.form_group(served + device.backend());
  }
  const Worker worker{job, ranks, device};
  Plan plan = make_plan(worker);
  Goldens goldens(job, ranks.rank());
  if (job.command == "record") {
    group_by_utility(job, plan.tasks);
  } else {
    for (const Task& task : plan.tasks) goldens.find(task);
    for (const Task& task : plan.grouped) goldens.find(task);
  }
  announce(worker, plan);
  // What has been imported is never garbage, and collections are quick without it.
  import("gc").attr("freeze")();
  started = true;

  if (job.command == "record") return record(worker, plan.tasks, goldens);
  run(worker, plan.tasks, goldens);
}

int serve(bool grouped) {
  // Never destroyed: that would wait on peers that may be gone.
  static Ranks& ranks = *new Ranks(grouped);
  Channel& channel = ranks.channel();
  bool started = false;
  try {
    work(ranks, started);
    ranks.barrier();
    channel.send("bye");
    return kPassed;
  } catch (const InputError& error) {
    channel.send("refused", {{"message", error.what()}});
  } catch (const py::error_already_set& error) {
    if (is_input_error(error)) {
      channel.send("refused", {{"message", text_of(error.value())}});
    } else {
      channel.send("broken", {{"message", started ? describe(error) : error.what()}});
    }
  } catch (const std::exception& error) {
    channel.send("broken", {{"message", error.what()}});
  }
  return kFailed;
}

}  // namespace
}  // namespace assay::bench

// With --grouped it is a rank that has peers to meet, and with --nursery it forks other workers.
int main(int argc, char** argv) {
  using namespace assay;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    reference::start_interpreter(bench::installation::python(), bench::installation::site());
    bool grouped = argc > 1;
    if (argc > 2 && std::string_view(argv[1]) == bench::kNurseryFlag) {
      grouped =
          bench::import("assay_catalog.nursery").attr("serve")(std::stoi(argv[2])).cast<bool>();
      prctl(PR_SET_PDEATHSIG, SIGKILL);  // A fork clears it.
    }
    reference::exit_interpreter(bench::serve(grouped));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "assay-worker: %s\n", error.what());
    std::_Exit(bench::kBadInput);
  }
}
