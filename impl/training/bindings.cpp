#include "assay/training/bindings.h"

namespace assay::python {

void bind_training(py::module_& module) { bind_accelerator(module); }

}  // namespace assay::python
