#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "bench/supervise/merge.h"
#include "bench/supervise/watchdog.h"

namespace assay::bench {

// The results of one group of ranks, gathered over as many launches as its faults make necessary.
// Every planned row ends in the report: one that never came back is skipped or failed, not lost.
class Ledger {
 public:
  explicit Ledger(int ranks) : ranks_(ranks) {}

  // Ends the work. With no plan yet, `expected` stands for its rows.
  void stop_at_deadline(const std::vector<Row>& expected);

  void heard(int rank, const event::Event& event);

  // Fails the rows that the fault hit, and tells `job` what the next launch must leave out.
  void charge(const Fault& fault, Job& job);

  void add_to(Report& report) const;

  // Of the first plan.
  bool has_plan() const { return !plan_.environment.empty(); }
  const std::vector<Row>& grouped_rows() const { return plan_.grouped; }
  std::size_t tasks() const { return plan_.tasks.size(); }
  std::size_t tasks_done() const;

 private:
  Check failure_of(const Row& row, const Fault& fault) const;
  void charge_candidate(const Fault& fault, Job& job);

  std::size_t ranks_;
  event::Planned plan_;
  event::Part part_;  // Of the task at hand.
  bool cut_short_ = false;
  std::map<std::string, std::set<int>> done_;
  // By row id, then by rank.
  std::map<std::string, std::map<int, event::Checked>> checks_;
  std::map<std::string, std::map<int, Measurement>> measurements_;
  std::map<std::string, Check> faulted_;
  std::map<std::pair<std::string, std::string>, int> fault_counts_;
};

}  // namespace assay::bench
