#include "assay/python/bindings.h"

namespace assay::python {

void bind_lora(py::module_&) {}

}  // namespace assay::python
