#include "bench/supervise/ledger.h"

#include <algorithm>

namespace assay::bench {
namespace {

// Each fault costs a launch, so a contender that keeps causing them is dropped for that utility.
constexpr int kFaultsAllowed = 2;

// The row's results by rank, or none unless every rank has reported.
template <typename T>
std::vector<T> from_all(const std::map<std::string, std::map<int, T>>& results, const Row& row,
                        std::size_t ranks) {
  std::vector<T> all;
  if (const auto found = results.find(row.id());
      found != results.end() && found->second.size() == ranks) {
    for (const auto& [rank, result] : found->second) all.push_back(result);
  }
  return all;
}

}  // namespace

void Ledger::heard(int rank, const event::Event& event) {
  if (const auto* plan = std::get_if<event::Planned>(&event); plan && rank == 0) {
    if (!has_plan()) plan_ = *plan;
    part_ = {};
  } else if (const auto* checked = std::get_if<event::Checked>(&event)) {
    checks_[checked->check.row.id()][rank] = *checked;
  } else if (const auto* measured = std::get_if<event::Measured>(&event)) {
    measurements_[measured->measurement.row.id()][rank] = measured->measurement;
  } else if (const auto* counted = std::get_if<event::Counted>(&event)) {
    measurements_.at(counted->row)
        .at(rank)
        .counts.insert(counted->counts.begin(), counted->counts.end());
  } else if (const auto* done = std::get_if<event::Done>(&event)) {
    done_[done->task].insert(rank);
    if (rank == 0) part_ = {};
  } else if (const auto* part = std::get_if<event::Part>(&event); part && rank == 0) {
    part_ = *part;
  } else if (const auto* loading = std::get_if<event::Loading>(&event)) {
    if (rank == 0 && loading->has_ended) plan_.environment.update(loading->facts);
  }
}

Check Ledger::failure_of(const Row& row, const Fault& fault) const {
  Check check = failed(row, fault.problem);
  if (!part_.choices.empty()) check.place(part_.about, part_.choices);
  return check;
}

void Ledger::stop_at_deadline(const std::vector<Row>& expected) {
  if (!has_plan()) plan_.tasks.push_back({"", expected});
  cut_short_ = tasks_done() < tasks();
}

void Ledger::charge(const Fault& fault, Job& job) {
  for (const auto& [task, ranks] : done_) {
    if (ranks.size() == ranks_) job.so_far.finished.insert(task);
  }
  if (job.candidate) return charge_candidate(fault, job);
  const bool recording = job.records();
  const Row* culprit = nullptr;
  for (const event::Task& task : plan_.tasks) {
    if (task.name != fault.task) continue;
    if (fault.row.empty()) job.so_far.finished.insert(task.name);
    for (const Row& row : task.rows) {
      if (row.id() == fault.row) culprit = &row;
      // While recording, a fault of the original is an outcome, which the next launch judges.
      if (fault.row.empty() || (row.id() == fault.row && !recording)) {
        faulted_[row.id()] = failure_of(row, fault);
      }
    }
  }
  if (culprit == nullptr) return;
  job.so_far.faults[fault.row] = fault.problem.was_stopped() ? "hangs" : "crashes";
  if (recording || ++fault_counts_[{culprit->utility, culprit->contender}] < kFaultsAllowed) return;
  for (const event::Task& task : plan_.tasks) {
    for (const Row& row : task.rows) {
      if (row.utility != culprit->utility || row.contender != culprit->contender) continue;
      if (job.so_far.finished.contains(task.name) ||
          !job.so_far.faults.emplace(row.id(), "dropped").second) {
        continue;
      }
      faulted_[row.id()] = {row, Status::kSkipped, row.contender + " kept crashing or hanging"};
    }
  }
}

// Nobody else is in its process, so it also answers for a fault in a step of the harness's own.
void Ledger::charge_candidate(const Fault& fault, Job& job) {
  for (const event::Task& task : plan_.tasks) {
    if (task.name != fault.task) continue;
    const Row& row = task.rows.at(0);
    faulted_[row.id()] = failure_of(row, fault);
    job.so_far.finished.insert(task.name);
    if (fault.problem.kind == Kind::kLoading) {
      job.so_far.given_up = "the candidate could not be loaded";
    } else if (!task.excuse.empty()) {
      faulted_[row.id()].excuse(task.excuse);
    } else if (++fault_counts_[{row.utility, row.contender}] >= kFaultsAllowed) {
      job.so_far.given_up = "the candidate kept crashing or hanging";
    }
  }
}

void Ledger::add_to(Report& report) const {
  report.append({.environment = plan_.environment, .dropped = plan_.dropped});
  if (cut_short_) report.mark_cut_short();
  for (const event::Task& task : plan_.tasks) {
    for (const Row& row : task.rows) {
      Check check{row, Status::kSkipped,
                  cut_short_ ? "the deadline had passed" : "the ranks stopped before it ran"};
      if (const auto fault = faulted_.find(row.id()); fault != faulted_.end()) {
        check = fault->second;
      } else if (const auto all = from_all(checks_, row, ranks_); !all.empty()) {
        check = merge(all);
      }
      const auto timed = from_all(measurements_, row, ranks_);
      if ((check.status < Status::kSkipped || check.near_miss) && !timed.empty()) {
        report.measurements.push_back(merge(timed));
        report.measurements.back().near_miss = check.near_miss;
      }
      report.checks.push_back(std::move(check));
    }
  }
}

std::size_t Ledger::tasks_done() const {
  return std::count_if(done_.begin(), done_.end(),
                       [&](const auto& task) { return task.second.size() == ranks_; });
}

}  // namespace assay::bench
