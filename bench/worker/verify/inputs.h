#pragma once

#include <optional>
#include <string>

#include "bench/worker/task.h"
#include "bench/worker/verify/compare.h"

namespace assay::bench {

// A case's arguments, freshly built. Other variants have other values in tensors of the same
// shapes.
class Inputs {
 public:
  Inputs(const Worker& worker, const Task& task, int variant);

  // The catalog's Call.
  const py::object& call() const { return call_; }

  // function(*args, **kwargs)
  py::object apply(const py::object& function) const;
  // drive(contender, *args, **kwargs)
  py::object drive(const py::object& drive, const Contender& contender) const;

  // Of the arguments alone, whose bits are the same on every platform.
  std::string digest() const;
  // Whether a recording on the CPU had this digest, though these inputs may name their device.
  bool were_recorded_as(const std::string& recorded, const Device& device) const;

  // The arguments and held tensors.
  Observation leaves() const;
  // Their forms, and a copy of all the memory behind them.
  Observation snapshot() const;
  // What differs from the snapshot, if anything.
  std::optional<std::string> change_since(const Observation& snapshot) const;

  // The same forms, with that memory itself as bytes.
  Observation memory() const;

  // Whether `other` differs in nothing, unless in its tensors' values.
  bool is_laid_out_like(const Inputs& other) const;
  // Whether `other` differs in its tensors' values and in nothing else.
  bool can_refill_from(const Inputs& other) const;
  // Overwrites the tensors where they are, unseen by their version counters.
  void refill_from(const Inputs& other) const;
  // The device's tensors hold zeros until the current stream, so much later, puts their values
  // back. A kernel on another stream that does not wait for that one reads the zeros.
  void write_late(const Device& device, double seconds) const;

 private:
  Observation arguments() const;

  py::object call_;
};

struct Outcome {
  Observation observation;
  py::object value;  // Null if the call raised.
  // A sample, copied before anything waited for another thread or stream.
  Observation at_return;

  bool changed_since_return() const { return digest(sample(observation)) != digest(at_return); }
};

// Drives the contender with every new allocation poisoned, so that unwritten output shows as NaN.
// Throws if the call has spoilt the device.
Outcome run_poisoned(const Worker& worker, const Task& task, const Contender& contender,
                     const Inputs& inputs);

struct Judged {
  Observation result;
  Observation expected;  // If not empty: the exact result for the choices that the contender made.
};

// A candidate's or a peer's result is first given the case's leeway.
Judged with_leeway(const Task& task, const Contender& contender, const Inputs& inputs,
                   const py::object& result);

}  // namespace assay::bench
