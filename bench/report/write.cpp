#include "bench/report/report.h"

namespace assay::bench {
namespace {

Json contents(const Report& report) {
  return {{"environment", report.environment},
          {"checks", report.checks},
          {"measurements", report.measurements}};
}

}  // namespace

void to_json(Json& out, const Row& row) {
  out = {{"id", row.id()},
         {"utility", row.utility},
         {"case", row.case_name},
         {"dtype", row.dtype},
         {"contender", row.contender},
         {"device", row.device},
         {"ranks", row.ranks},
         {"backend", row.backend},
         {"mesh", row.mesh},
         {"shared_gpu", row.shared_gpu}};
}

void to_json(Json& out, const Check& check) {
  out = check.row;
  out.update({{"status", check.status},
              {"reason", check.reason},
              {"max_error", check.max_error},
              {"bound_used", check.bound_used},
              {"oracles", check.oracles},
              {"repeat", check.repeat}});
  if (check.kind != Kind::kNone) out.update({{"kind", check.kind}, {"subject", check.subject}});
  if (!check.shrunk.empty()) out["shrunk"] = check.shrunk;
  if (check.near_miss) out["near_miss"] = true;
  if (!check.note.empty()) out["note"] = check.note;
  if (check.inputs > 1) out["inputs"] = check.inputs;
  if (!check.choices.empty()) out["choices"] = check.choices;
}

void to_json(Json& out, const Measurement& m) {
  out = m.row;
  out.update({{"seconds", m.seconds},
              {"floor_rounds", m.floor_rounds},
              {"floor_seconds", m.floor_seconds()},
              {"bytes_moved", m.bytes_moved},
              {"peak_bytes", m.peak_bytes()},
              {"host_peak_bytes", m.host_peak_bytes},
              {"device_peak_bytes", m.device_peak_bytes},
              {"output_bytes", m.output_bytes},
              {"counts", m.counts},
              {"counters", m.counters},
              {"gpu_state", m.gpu_state}});
  if (m.near_miss) out["near_miss"] = true;
  if (!m.process.empty()) out["process"] = m.process;
  if (!m.kernel_seconds.empty()) out["kernel_seconds"] = m.kernel_seconds;
  if (!m.anchor_seconds.empty()) out["anchor_seconds"] = m.anchor_seconds;
  for (const Pair& pair : m.pairs) {
    out["pairs"].push_back({{"seconds", pair.seconds},
                            {"baseline_seconds", pair.baseline_seconds},
                            {"calls", pair.calls}});
  }
}

void to_json(Json& out, const Report& report) {
  out = contents(report);
  out["schema"] = kReportSchema;
  if (!report.baseline) return;
  out["baseline"] = contents(*report.baseline);
  out["baseline"]["dropped"] = report.baseline->dropped;
}

}  // namespace assay::bench
