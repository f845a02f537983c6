#include "assay/python/bindings.h"

namespace assay::python {

void bind_sampling(py::module_&) {}

}  // namespace assay::python
