#include "bench/worker/case.h"

namespace assay::bench {
namespace {

py::object unless_none(const py::object& value) { return value.is_none() ? py::object() : value; }

Devices read_devices(const py::object& names) {
  return {names.contains("cpu"), names.contains("cuda")};
}

void read_workload(const py::object& source, Case& read) {
  read.reads = source.attr("reads").cast<std::int64_t>();
  read.writes = source.attr("writes").cast<std::int64_t>();
  // Another build's catalog may be older than this field.
  read.uploads = py::getattr(source, "uploads", py::int_(0)).cast<std::int64_t>();
  read.timed = unless_none(source.attr("timed"));
  read.reset = unless_none(source.attr("reset"));
  read.counters = unless_none(source.attr("counters"));
  read.peers = source.attr("peers");
}

}  // namespace

py::object Case::bind(const py::object& utilities, bool are_originals) const {
  for (const char* field : {are_originals ? "bind_original" : "bind", "bind"}) {
    if (!record.attr(field).is_none()) return record.attr(field)(utilities);
  }
  return utilities.attr(utility.c_str());
}

Case read_case(const py::object& record, const py::object& source, int world) {
  const auto field = [&](const char* name) { return unless_none(source.attr(name)); };
  const auto [ulps, terms] = record.attr("bound").cast<std::pair<double, double>>();
  const auto [absolute, relative] = record.attr("tolerances")
                                        .attr("get")(source.attr("dtype"), py::make_tuple(0, 0))
                                        .cast<std::pair<double, double>>();
  Case read{.record = record,
            .source = source,
            .utility = text_of(record.attr("utility")),
            .name = text_of(source.attr("name")),
            .key = text_of(source.attr("key")),
            .has_kernels = record.attr("kernels").cast<bool>(),
            .has_golden = source.attr("has_golden").cast<bool>(),
            .has_additions = py::len(source.attr("additions")) > 0,
            .mutates = source.attr("mutates").cast<bool>(),
            .devices = read_devices(source.attr("devices")),
            .bound = {.ulps = ulps, .terms = terms},
            .tolerance = {absolute, relative},
            .max_error = source.attr("max_error").cast<double>(),
            .inputs = field("inputs"),
            .drive = field("drive"),
            .exact = field("exact") ? field("exact") : unless_none(record.attr("exact")),
            .raises = field("raises"),
            .leeway = field("leeway"),
            .replicated = field("replicated"),
            .needs = field("needs"),
            .is_workload = py::hasattr(source, "reads")};
  if (field("dtype")) read.dtype = read.key.substr(read.name.size() + 1);
  if (field("promise")) read.promise = text_of(field("promise"));
  if (const py::object worlds = field("worlds")) {
    read.is_grouped = true;
    read.fits_world = worlds.contains(world);
    read.mesh = field("mesh") && read.fits_world ? text_of(field("mesh")(world))
                                                 : "world=" + std::to_string(world);
  }
  if (const py::object declared = field("divergence")) {
    read.divergence = {text_of(declared.attr("reason")), read_devices(declared.attr("devices")),
                       declared.attr("fatal").cast<bool>(), declared.attr("certain").cast<bool>()};
  }
  if (read.is_workload) read_workload(source, read);
  return read;
}

}  // namespace assay::bench
