#include "bench/worker/verify/series.h"

#include <algorithm>

#include "bench/worker/verify/verifier.h"

namespace assay::bench {
namespace {

struct Entrant {
  const Contender* contender;
  event::Checked all{
      {contender->row, Status::kSkipped, "the candidate supports none of its inputs"}};
  int inputs = 0;
  bool is_open = true;

  void add(const event::Checked& one, const event::Part& part) {
    const Check before = all.check;
    Check& check = all.check;
    if (inputs == 0 || one.check.is_worse_than(before)) {
      check = one.check;
      if (check.status == Status::kFail) check.place(part.about, part.choices);
    }
    check.max_error = std::max(before.max_error, one.check.max_error);
    check.bound_used = std::max(before.bound_used, one.check.bound_used);
    check.inputs = ++inputs;
    all.bits += one.bits;
  }
};

}  // namespace

std::vector<event::Checked> check_series(const Worker& worker, const Task& task,
                                         const std::vector<const Contender*>& contenders) {
  const Options& options = worker.job.options;
  std::vector<Entrant> entries;
  entries.reserve(contenders.size());
  for (const Contender* contender : contenders) entries.push_back({contender});
  // An emulator is that much slower.
  const double scale = contenders.empty() || contenders.front()->row.is_on_hardware() ? 1 : 0x1p-6;
  for (const py::handle source : task.spec.parts(options.seed, task.support, scale)) {
    const Task one = with_case(task, py::reinterpret_borrow<py::object>(source), options.ranks);
    const event::Part part{text_of(source.attr("about")), text_of(source.attr("choices"))};
    worker.send(part);
    const Verifier verifier(worker, one, nullptr);
    for (Entrant& entry : entries) {
      if (!entry.is_open) continue;
      entry.add(verifier.check(*entry.contender).result, part);
      const Check& check = entry.all.check;
      entry.is_open = !worker.ranks.any(check.is_wrong() || check.status == Status::kSkipped);
    }
    if (std::ranges::none_of(entries, &Entrant::is_open)) break;
  }

  std::vector<event::Checked> results;
  for (Entrant& entry : entries) {
    // Errors on other inputs could not be compared with these.
    if (task.spec.name.starts_with(kDrawnCase)) {
      entry.all.check.max_error = entry.all.check.bound_used = std::nullopt;
    }
    results.push_back(std::move(entry.all));
  }
  return results;
}

}  // namespace assay::bench
