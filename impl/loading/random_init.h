#pragma once

#include <string>
#include <vector>

#include "assay/loading/model_state.h"

// A model's own initialisers, run so that the values do not depend on how it is sharded.
namespace assay::python {

// Until it is destroyed, this rank draws the random numbers of the lowest rank that holds the same
// model. Creating one is a collective.
class SharedRandomState {
 public:
  explicit SharedRandomState(const ModelState& state);
  SharedRandomState(const SharedRandomState&) = delete;
  SharedRandomState& operator=(const SharedRandomState&) = delete;
  ~SharedRandomState();

 private:
  std::vector<std::pair<py::object, py::object>> own_states_;  // A setter, and its argument.
};

// Raises ValueError, and changes nothing, if one of these is a buffer that is not saved, has no
// values and would get none from `initialize_model` or else from `initialize_weights`.
void check_derived_buffers(const py::object& model, const std::vector<Weight*>& wanted,
                           bool whole_model);

// Initialises these tensors, which must have memory, and changes no other. A buffer that had
// values keeps them unless the model's `_init_weights` sets it. Returns warnings.
std::vector<std::string> initialize_weights(const ModelState& state,
                                            const std::vector<Weight*>& wanted);

// Initialises every parameter. A buffer keeps its values unless an initialiser sets it. Returns
// warnings.
std::vector<std::string> initialize_model(const ModelState& state);

}  // namespace assay::python
