#pragma once

#include "assay/python/bindings.h"

namespace assay::python {

void bind_attributes(py::module_& module);
void bind_forward_redirection(py::module_& module);
void bind_modes(py::module_& module);
void bind_sharing(py::module_& module);
void bind_summaries(py::module_& module);

}  // namespace assay::python
