#pragma once

#include "assay/python/bindings.h"

namespace assay::python {

void bind_accelerator(py::module_& module);

}  // namespace assay::python
