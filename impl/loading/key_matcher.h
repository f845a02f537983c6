#pragma once

#include <string>
#include <vector>

#include "assay/loading/model_state.h"

namespace assay::python {

struct KeyMatch {
  std::string name;          // The key after renaming.
  Weight* weight = nullptr;  // Null if the model has no use for the key.
  py::object converter;      // transformers' WeightConverter, or null if it is stored as it is.
  size_t pattern = 0;        // Which of the converter's source patterns matched.
};

// Maps a checkpoint's keys to a model's tensors, with transformers' own tables if it is theirs.
class KeyMatcher {
 public:
  explicit KeyMatcher(const ModelState& state);

  // Some renamings have state, so give keys in `natural_less` order, as transformers does.
  KeyMatch match(const std::string& key) const;

  // The name, and what it would be in a model with or without a head.
  std::vector<std::string> spellings(const std::string& name) const;

  // Empty or ending in a dot.
  const std::string& base_prefix() const { return base_prefix_; }

  // Those of these names that transformers would report.
  std::vector<std::string> reported_missing(const std::vector<std::string>& names) const;
  std::vector<std::string> reported_unexpected(const std::vector<std::string>& names) const;

 private:
  KeyMatch with_any_prefix(const std::string& name) const;
  std::vector<std::string> reported(const char* kind, const std::vector<std::string>& names) const;

  const ModelState& state_;
  std::string base_prefix_;
  py::object rename_;
  py::list renamings_, converters_;
};

// Orders runs of digits by value, so that expert 2 comes before expert 10.
bool natural_less(std::string_view a, std::string_view b);

}  // namespace assay::python
