#pragma once

#include "assay/loading/model_state.h"

// What modules add to load_state_dict, which reading straight into their memory passes by.
namespace assay::python {

// Raises ValueError if a module has code of its own that could change what it loads.
void check_load_hooks(const ModelState& state);

// The modules that have `set_extra_state`, by the key of that state.
std::unordered_map<std::string, py::object> modules_with_extra_state(const ModelState& state);

}  // namespace assay::python
