#pragma once

#include <vector>

#include "assay/grads/grads.h"
#include "assay/python/bindings.h"

namespace assay::python {

// What the caller says of a layout that the model does not show.
struct Declarations {
  int64_t pipeline_stage = 0;
  py::object per_rank, per_rank_group, tied;
  // Whether the ties that a transformers model lists are taken to hold between stages.
  bool trusts_listed_ties = true;
};

// A module's gradients as the core takes them, from their names, meshes and wrappers.
std::vector<Gradient> gradients_of(const py::object& model, const Declarations& declared,
                                   int world);

}  // namespace assay::python
