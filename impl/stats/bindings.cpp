#include "assay/python/bindings.h"

namespace assay::python {

void bind_stats(py::module_&) {}

}  // namespace assay::python
