#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "bench/worker/python.h"
#include "bench/worker/verify/compare.h"

namespace assay::bench {

// The catalog's two kinds of device.
struct Devices {
  bool cpu = false, cuda = false;

  bool have(const std::string& kind) const { return kind == "cpu" ? cpu : cuda; }
};

struct Divergence {
  std::string reason;
  Devices devices;  // None, unless the case declares one.
  bool is_fatal = false, is_certain = true;
};

// One case or workload, with what its record says of it. bench/assay_catalog/record.py describes
// each field. A function that the catalog leaves out is null.
struct Case {
  py::object record, source;  // For the worker's own Python.
  std::string utility, name, key;
  std::optional<std::string> dtype, mesh, promise, excuse;
  bool has_kernels = false, has_golden = false, has_original = false, mutates = false;
  bool is_grouped = false, fits_world = true, is_repeated = true;
  Devices devices;
  Divergence divergence;
  // What is asked of assay's code, of candidates and peers, and of the original. A near miss is
  // within the last two together, in the input's own precision.
  Margin bound, fair, tolerance, near;
  double max_error = 0;
  py::object inputs, drive, exact, raises, leeway, replicated, needs, reference;
  py::object parts;  // Of a described case.

  bool is_workload = false;
  std::int64_t reads = 0, writes = 0, uploads = 0;
  double flops = 0, new_bytes = 0;
  py::object timed, reset, counters;
  py::dict peers;

  bool diverges_on(const std::string& kind) const { return divergence.devices.have(kind); }
  bool is_fatal_on(const std::string& kind) const {
    return diverges_on(kind) && divergence.is_fatal;
  }
  // The contender, from a namespace of assay's utilities or of the originals.
  py::object bind(const py::object& utilities, bool are_originals = false) const;
};

Case read_case(const py::object& record, const py::object& source, int world);

}  // namespace assay::bench
