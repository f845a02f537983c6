#include "bench/worker/case.h"

namespace assay::bench {
namespace {

// Null for None. Another build's catalog may also be older than the field.
py::object field_of(const py::object& owner, const char* name) {
  const py::object value = py::getattr(owner, name, py::none());
  return value.is_none() ? py::object() : value;
}

double number_of(const py::object& owner, const char* name) {
  const py::object value = field_of(owner, name);
  return value ? value.cast<double>() : 0;
}

void read_margins(const py::object& record, const py::object& dtype, Case& read) {
  const py::object bound = record.attr("bound"),
                   tolerance = record.attr("tolerances").attr("get")(dtype);
  const at::ScalarType type = dtype.is_none() ? at::kFloat : dtype.cast<at::ScalarType>();
  const double epsilon = epsilon_of(at::isFloatingType(type) ? type : at::kFloat);
  read.bound = {.ulps = number_of(bound, "ulps"), .terms = number_of(bound, "terms")};
  read.tolerance = {.absolute = number_of(tolerance, "absolute"),
                    .relative = number_of(tolerance, "relative"),
                    .plain = number_of(tolerance, "terms") * epsilon};
  read.fair = read.bound;
  read.fair.ulps = std::max(1.0, read.bound.ulps);
  read.fair.plain = import("assay_reference.exact").attr("plain_share")(dtype).cast<double>();
  read.near = read.fair + read.tolerance + Margin{.plain = epsilon / 2};
}

Devices read_devices(const py::object& names) {
  return {names.contains("cpu"), names.contains("cuda")};
}

void read_workload(const py::object& source, Case& read) {
  read.reads = source.attr("reads").cast<std::int64_t>();
  read.writes = source.attr("writes").cast<std::int64_t>();
  read.uploads = static_cast<std::int64_t>(number_of(source, "uploads"));
  read.flops = number_of(source, "flops");
  read.new_bytes = number_of(source, "new_bytes");
  read.timed = field_of(source, "timed");
  read.reset = field_of(source, "reset");
  read.counters = field_of(source, "counters");
  read.peers = source.attr("peers");
}

}  // namespace

py::object Case::bind(const py::object& utilities, bool are_originals) const {
  if (are_originals && reference) return reference;
  for (const char* field : {are_originals ? "bind_original" : "bind", "bind"}) {
    if (!record.attr(field).is_none()) return record.attr(field)(utilities);
  }
  return utilities.attr(utility.c_str());
}

Case read_case(const py::object& record, const py::object& source, int world) {
  const auto field = [&](const char* name) { return field_of(source, name); };
  const auto holds = [&](const char* name) { return !field(name) || field(name).cast<bool>(); };
  Case read{.record = record,
            .source = source,
            .utility = text_of(record.attr("utility")),
            .name = text_of(source.attr("name")),
            .key = text_of(source.attr("key")),
            .has_kernels = record.attr("kernels").cast<bool>(),
            .has_golden = holds("has_golden"),
            .has_original = holds("has_original"),
            .mutates = holds("mutates"),
            .is_repeated = holds("repeated"),
            .devices = read_devices(source.attr("devices")),
            .max_error = source.attr("max_error").cast<double>(),
            .inputs = field("inputs"),
            .drive = field("drive"),
            .exact = field("exact") ? field("exact") : field_of(record, "exact"),
            .raises = field("raises"),
            .leeway = field("leeway"),
            .replicated = field("replicated"),
            .needs = field("needs"),
            .reference = field_of(record, "reference"),
            .parts = field("parts"),
            .is_workload = py::hasattr(source, "reads")};
  read_margins(record, source.attr("dtype"), read);
  if (field("dtype")) read.dtype = read.key.substr(read.name.size() + 1);
  if (field("excused")) read.excuse = text_of(field("excused"));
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
