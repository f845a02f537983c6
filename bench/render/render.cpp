#include "bench/render/render.h"

#include <fmt/format.h>

#include <map>

#include "bench/render/runs.h"
#include "bench/report/files.h"

namespace assay::bench::render {

ExitCode render_command(const Request& request) {
  const std::map<std::string, std::string (*)(const Runs&)> formats{
      {"html", as_html}, {"markdown", as_markdown}, {"junit", as_junit}};
  const auto format = formats.find(request.format);
  if (format == formats.end()) {
    throw InputError(fmt::format("--format is html, markdown or junit, not '{}'", request.format));
  }
  if (request.reports.empty()) throw InputError("render needs at least one report");
  std::vector<std::string> inputs = request.reports;
  inputs.insert(inputs.end(), {request.baseline, request.policy});
  require_writable(request.out, inputs);
  write_atomically(request.out, format->second(read_runs(request)));
  return kPassed;
}

}  // namespace assay::bench::render
