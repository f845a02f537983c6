#pragma once

#include <string>
#include <vector>

#include "assay/loading/stand_ins.h"

// PEFT's adapters, left as if they had been added after the load. `wanted` is always the weights
// that the checkpoint does not hold, adapters or not.
namespace assay::python {

// Such as "default".
std::string adapter_name(const ModelState& state, const Weight& weight);

// Raises ValueError if an adapter is merged, or needs an initialisation that cannot be repeated.
void check_adapters(const ModelState& state, const std::vector<Weight*>& wanted);

// Raises ValueError if an adapter that would start afresh has been trained, or one of the
// `modules_to_save` that would get its original's values.
void check_none_is_trained(const ModelState& state, const std::vector<Weight*>& wanted,
                           const std::vector<Weight*>& copies);

// The adapters' weights that are to be initialised.
std::vector<Weight*> fresh_adapters(const ModelState& state, const std::vector<Weight*>& wanted);

// Runs PEFT's initialisers for those. False if there are none. What PEFT leaves to a layer's
// constructor stays unset.
bool reset_adapters(const ModelState& state, const std::vector<Weight*>& wanted,
                    StandIns& stand_ins);

// Computes DoRA's magnitudes from the weights as they are now. For sharded ones it is a collective.
void derive_magnitudes(const ModelState& state, const std::vector<Weight*>& wanted);

}  // namespace assay::python
