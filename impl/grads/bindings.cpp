#include "assay/python/bindings.h"

namespace assay::python {

void bind_grads(py::module_&) {}

}  // namespace assay::python
