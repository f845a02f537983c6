#pragma once

#include <vector>

#include "assay/python/lookup.h"

namespace assay::python {

// The FSDPParamGroups of a module that FSDP2 has been applied to. Where parameters may each have a
// mesh, there is one for each mesh.
inline std::vector<py::object> fsdp_groups_of(const py::handle& unit) {
  const py::object state = unit.attr("_get_fsdp_state"_name)();
  if (py::hasattr(state, "_fsdp_param_groups"_name))
    return state.attr("_fsdp_param_groups"_name).cast<std::vector<py::object>>();
  const py::object group = state.attr("_fsdp_param_group"_name);
  return group.is_none() ? std::vector<py::object>() : std::vector{group};
}

}  // namespace assay::python
