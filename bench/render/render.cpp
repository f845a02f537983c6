#include "bench/render/render.h"

#include <map>

#include "bench/render/runs.h"
#include "bench/report/files.h"

namespace assay::bench::render {

ExitCode render_command(const Request& request) {
  const std::map<std::string, std::string (*)(const Runs&)> formats{
      {"html", as_html}, {"markdown", as_markdown}, {"junit", as_junit}};
  std::vector<std::string> inputs = request.reports;
  inputs.insert(inputs.end(), {request.baseline, request.policy});
  require_writable(request.out, inputs);
  write_atomically(request.out, formats.at(request.format)(read_runs(request)));
  return kPassed;
}

}  // namespace assay::bench::render
