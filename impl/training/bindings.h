#pragma once

#include "assay/python/bindings.h"

namespace assay::python {

void bind_accelerator(py::module_& module);
void bind_process(py::module_& module);
void bind_profiling(py::module_& module);
void bind_trainer(py::module_& module);
void bind_values(py::module_& module);

}  // namespace assay::python
