#pragma once

#include <set>
#include <string>
#include <vector>

#include "assay/loading/checkpoint.h"
#include "assay/loading/model_state.h"
#include "assay/loading/read.h"

namespace assay::python {

// A stored tensor, and the box of a model's tensor that it fills.
struct Piece {
  const CheckpointTensor* source = nullptr;
  std::vector<std::pair<int64_t, Range>> box;  // Dimensions that are not listed are whole.
};

struct PlannedWeight {
  Weight* weight = nullptr;
  Shard shard;
  std::vector<Piece> pieces;
};

// Points into the model's state and the checkpoint, which must outlive it.
struct LoadPlan {
  std::vector<PlannedWeight> reads;
  std::vector<Weight*> to_initialize;
  std::vector<std::string> missing, unexpected;  // As they would be reported by this rank alone.
  // For comparing with other ranks: the keys that are read, and whether each weight is stored.
  std::set<std::string> used_keys, found;
  std::vector<std::string> absent;
  std::vector<std::string> warnings;
};

// Matches keys and checks shapes and dtypes. May untie weights in `state`, but leaves the model
// alone. Throws CheckpointError for a checkpoint that does not fit.
LoadPlan plan_load(ModelState& state, const Checkpoint& checkpoint);

// Fills the planned tensors, which must have memory by now. `progress` is called with the GIL.
void read_planned(const LoadPlan& plan, const ReadProgress& progress);

}  // namespace assay::python
