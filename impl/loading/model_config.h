#pragma once

#include "assay/loading/checkpoint.h"
#include "assay/loading/model_state.h"

// What a transformers model's configs say about a load, and what a load changes in them. For any
// other model there is nothing to do.
namespace assay::python {

NamedFiles files_named_by_config(const ModelState& state);

// Throws CheckpointError where from_pretrained would do more than load the weights: it would
// quantise the model's layers, or add an adapter that is in the folder.
void check_plain_checkpoint(const ModelState& state, const std::filesystem::path& folder);

// The generation config in the folder, with whatever the user has set on the model's. None if the
// model's is to stay.
py::object read_generation_config(const ModelState& state, const py::object& weights_path,
                                  const std::filesystem::path& folder);

// Gives a model that was built from its config the generation config that from_pretrained would,
// and notes that it has the one of `weights_path`.
void adopt_generation_config(const py::object& model, const py::object& weights_path,
                             const py::object& trust_remote_code);

// Sets the configs' `dtype`, and the generation config unless that is None.
void update_configs(const ModelState& state, at::ScalarType dtype,
                    const py::object& generation_config);

}  // namespace assay::python
