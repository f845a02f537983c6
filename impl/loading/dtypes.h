#pragma once

#include <string>
#include <unordered_map>

#include "assay/loading/model_state.h"

namespace assay::python {

// The dtype of each tensor of a model that is loaded as `asked`: what from_pretrained and then
// get_peft_model would give it.
class Dtypes {
 public:
  Dtypes(const ModelState& state, at::ScalarType asked);

  // Sets each `Weight::dtype`.
  void assign() const;

 private:
  void follow(int64_t pretrained);
  at::ScalarType choose(const Weight& weight) const;

  const ModelState& state_;
  at::ScalarType asked_;
  std::unordered_map<std::string, at::ScalarType> by_base_name_;
};

}  // namespace assay::python
