#pragma once

#include <string>
#include <vector>

#include "bench/worker/python.h"

namespace assay::bench {

// One node of a result. Two results are alike when their paths and forms are equal.
struct Leaf {
  std::string path;   // result['gradient'][0]
  std::string form;   // "tuple of 2", "Tensor float32 [2, 3]", "float", "'text'", "raises KeyError"
  at::Tensor values;  // For a tensor or a float.
  std::string note;   // An exception's message. It is shown, never compared.
  bool sampled = false;

  // Only in an exact result, for a number that may be missed by rounding.
  at::Tensor terms, growth;
  at::ScalarType dtype = at::kDouble;
  at::ScalarType accumulator = at::kDouble;
};

// A Python value, flattened depth first. Its tensors share memory with the value's.
using Observation = std::vector<Leaf>;

Observation observe(const py::handle& value, const std::string& root = "result");
Observation observe_exception(const py::handle& type, const std::string& message = "");

// A call that did not return: `what` is "hangs" or "crashes".
Observation observe_fatal(const std::string& what);

bool is_exception(const Observation& observation);

// A copy on the CPU, in which each large tensor is cut down to evenly spread elements.
Observation sample(Observation observation);

// Goldens are recorded on the CPU, so wherever a form names this type of device, it now names that.
Observation as_on_cpu(Observation observation, const std::string& device_type);

// A golden's values with the terms of the sampled exact result, so that the bound applies to it
// too.
Observation with_terms(Observation golden, const Observation& sampled);

// A digest of the forms and of every bit of the values.
std::string digest(const Observation& observation);

}  // namespace assay::bench
