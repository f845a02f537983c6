#pragma once

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "assay/loading/conversion.h"

namespace assay::python {

struct PlannedWeight {
  Weight* weight = nullptr;
  Shard shard;
  std::vector<Piece> pieces;
};

// Points into the model's state and the checkpoint, which must outlive it.
struct LoadPlan {
  std::vector<PlannedWeight> reads;
  std::deque<CheckpointTensor> converted;
  std::vector<std::pair<py::object, std::string>> extra_states;  // A module, and its key.
  std::vector<Weight*> to_initialize;
  std::vector<Weight*> copies;                   // Of `modules_to_save`, with no keys of their own.
  std::vector<std::string> missing, unexpected;  // As they would be reported by this rank alone.
  // For comparing with other ranks: the keys that are read, and whether each weight is stored.
  std::set<std::string> used_keys, found;
  std::vector<std::string> absent;
  std::vector<std::string> warnings;
};

// Matches keys and checks shapes and dtypes. May untie weights in `state`, but leaves the model
// alone. Throws CheckpointError for a checkpoint that does not fit.
LoadPlan plan_load(ModelState& state, const Checkpoint& checkpoint);

// Fills the planned tensors, which must have memory by now, and sets modules' extra state.
// `progress` is called with the GIL.
void read_planned(const LoadPlan& plan, const Checkpoint& checkpoint, const ReadProgress& progress);

}  // namespace assay::python
