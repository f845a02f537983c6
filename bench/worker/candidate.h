#pragma once

#include "bench/verify/golden.h"
#include "bench/worker/task.h"

namespace assay::bench {

// The job's candidate, in the process that is its own. Every rank must make the same calls.
class Guest {
 public:
  explicit Guest(const Worker& worker) : worker_(worker) {}

  // Gives the task's one contender its function, or a reason to be skipped. The first task that is
  // to run loads the candidate, and so takes the blame if that ends the process.
  void admit(Task& task);

  // Counts a task that this rank may have seen it fail.
  void finish(bool failed_here);
  bool has_failed() const { return failures_ > 0; }

  // Looks for a smaller input that fails as the task's own does, and reports to the supervisor.
  void shrink(Task& task, Goldens& goldens);

 private:
  void load(const Task& task);
  std::string obstacle(const Task& task) const;

  const Worker& worker_;
  py::object loaded_;
  int failures_ = 0;
};

}  // namespace assay::bench
