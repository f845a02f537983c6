#include "assay/python/bindings.h"

namespace assay::python {

void bind_modules(py::module_&) {}

}  // namespace assay::python
