#include "assay/modules/bindings.h"

namespace assay::python {

void bind_modules(py::module_& module) {
  bind_attributes(module);
  bind_forward_redirection(module);
  bind_modes(module);
  bind_sharing(module);
  bind_summaries(module);
}

}  // namespace assay::python
