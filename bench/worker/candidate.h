#pragma once

#include "bench/worker/task.h"
#include "bench/worker/verify/golden.h"

namespace assay::bench {

// The job's candidate, if it has one, in the process that is its own. Every rank must make the same
// calls.
class Guest {
 public:
  explicit Guest(const Worker& worker) : worker_(worker) {}

  // Gives the task's one contender its function, or a reason to be skipped. The first task that is
  // to run loads the candidate, and so takes the blame if that ends the process.
  void admit(Task& task);

  // Counts a task, by this rank's worst check of it.
  void finish(const Check& worst);
  bool is_wrong() const { return is_wrong_; }

  // Looks for a smaller input that fails as the task's own does, and reports to the supervisor.
  void shrink(Task& task, Goldens& goldens);

 private:
  void load(const Task& task, const std::string& target);
  std::string obstacle(const Task& task) const;

  const Worker& worker_;
  py::object loaded_;
  int failures_ = worker_.job.candidate ? worker_.job.so_far.failures : 0;
  bool is_wrong_ = worker_.job.candidate && worker_.job.so_far.is_wrong;
};

}  // namespace assay::bench
