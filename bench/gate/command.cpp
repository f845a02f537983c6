#include "bench/gate/command.h"

#include <future>

#include "bench/gate/gate.h"
#include "bench/report/files.h"
#include "bench/report/stored.h"

namespace assay::bench::gate {

ExitCode gate_command(const Request& request) {
  if (!request.out.empty()) {
    require_writable(request.out, {request.report, request.baseline, request.policy});
  }
  const Policy policy = request.policy.empty() ? Policy() : read_policy(request.policy);
  // Parsing is most of the work.
  auto reading = std::async(std::launch::async, [&] {
    return request.baseline.empty() ? std::nullopt : std::optional(read_report(request.baseline));
  });
  const Report report = read_report(request.report);
  const std::optional<Report> baseline = reading.get();

  const Verdict verdict = judge(report, baseline ? &*baseline : nullptr, policy);
  write_and_print(request.out, request.out.empty() ? "" : to_text(verdict, 1) + '\n',
                  for_terminal(verdict));
  return verdict.code;
}

}  // namespace assay::bench::gate
