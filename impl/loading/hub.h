#pragma once

#include "assay/loading/checkpoint.h"
#include "assay/loading/model_state.h"

namespace assay::python {

// The folder that `weights_path` stands for. If it is no local path, but the Hub name that the
// model's config came from, the checkpoint's files are fetched into the Hub's cache. Any other name
// is taken for a path, so that a mistyped one never reaches the network.
std::filesystem::path checkpoint_folder(const py::object& weights_path, const ModelState& state,
                                        const NamedFiles& named);

}  // namespace assay::python
