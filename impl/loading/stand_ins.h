#pragma once

#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "assay/loading/model_state.h"

namespace assay::python {

// Initialisers are written for whole tensors: they zero a padding row, or set a weight along with
// its bias. So they run under a TorchFunctionMode that hands them a whole, plain stand-in for each
// of the model's tensors. This rank's shard of it is kept if the tensor is wanted, and no more than
// the stand-ins in use are alive at a time.
class StandIns {
 public:
  explicit StandIns(const ModelState& state);
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;
  ~StandIns();

  std::unordered_set<const Weight*> wanted;
  std::unordered_set<const Weight*> unset;  // Wanted, and not yet given values in full.
  bool restores_modules = false;            // Set when the modules hold loaded values.
  bool is_dry_run = false;                  // Only `unset` changes, and the model needs no memory.

  // A tied tensor takes values from its source alone, so `node` is the module being initialised.
  void run(int64_t node, const std::function<void()>& initializer);

 private:
  using Assigned = std::vector<std::pair<const Weight*, py::object>>;

  Assigned put_back(int64_t top);
  py::object call(const py::object& function, const py::object& args, const py::object& kwargs);
  py::object substitute(const py::handle& value);
  at::Tensor make(const Weight& weight) const;
  void retire_idle();
  bool keep(const Weight& weight, const at::Tensor& whole);

  const ModelState& state_;
  std::unordered_map<const Weight*, std::vector<const Weight*>> equals_;  // Twins and copies.
  const std::vector<ModuleNode>& nodes_;
  std::vector<std::vector<std::pair<const Weight*, const Slot*>>> slots_at_;
  std::unordered_set<const Slot*> given_up_;
  std::unordered_map<PyObject*, Weight*> by_tensor_;
  py::list keep_alive_;
  std::unordered_map<const Weight*, py::object> live_;
  py::object mode_;
  int64_t node_ = -1;
};

}  // namespace assay::python
