#include "bench/worker/environment.h"

#include <ATen/Parallel.h>

#include <fstream>

#include "assay/kernel/isa.h"
#include "bench/supervise/installation.h"

namespace assay::bench {
namespace {

using namespace pybind11::literals;

std::string processor() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    if (line.starts_with("model name")) return line.substr(line.find(':') + 2);
  }
  return text_of(import("platform").attr("machine")());
}

// The commit of the checkout that the goldens are in. An installed package has none.
std::optional<std::string> commit() {
  const std::filesystem::path checkout = installation::goldens().parent_path();
  if (!exists(checkout / ".git") || import("shutil").attr("which")("git").is_none()) return {};
  const std::vector<std::string> command{"git",      "-C",      checkout,      "describe",
                                         "--always", "--dirty", "--exclude=*", "--abbrev=12"};
  const py::object git =
      import("subprocess").attr("run")(command, "capture_output"_a = true, "text"_a = true);
  if (git.attr("returncode").cast<int>() != 0) return {};
  return text_of(git.attr("stdout").attr("strip")());
}

}  // namespace

Json package_versions() {
  Json versions{{"python", text_of(import("platform").attr("python_version")())}};
  for (const char* name : {"torch", "transformers", "accelerate", "peft", "safetensors"}) {
    if (import("importlib.util").attr("find_spec")(name).is_none()) continue;
    versions[name] = text_of(import("importlib.metadata").attr("version")(name));
  }
  return versions;
}

Json describe_environment(const Worker& worker) {
  const Job& job = worker.job;
  const py::module_ time = import("time");
  return {{"assay", ASSAY_VERSION},
          {"commit", commit()},
          {"started", text_of(time.attr("strftime")("%Y-%m-%dT%H:%M:%SZ", time.attr("gmtime")()))},
          {"command", job.command},
          {"size", job.size},
          {"ranks", job.ranks},
          {"processes", job.processes},
          {"deadline", job.deadline},
          {"model", job.model.empty() ? Json() : Json(job.model)},
          {"candidates", job.candidates},
          {"imports", job.imports},
          {"shapes", job.shapes},
          {"dtypes", job.dtypes},
          {"inputs", job.inputs.empty() ? Json() : Json(job.inputs)},
          {"replay", job.replay.empty() ? Json() : Json(job.replay)},
          {"originals", job.originals.empty() ? "goldens" : "live"},
          {"originals_folder", job.originals.empty() ? Json() : Json(job.originals)},
          {"device", worker.device.type()},
          {"gpu", worker.device.gpu_name()},
          {"cpu", processor()},
          {"instruction_set", cpu_instruction_set()},
          {job.grouped ? "threads_per_rank" : "threads", at::get_num_threads()},
          {"cuda_kernels", built_with_cuda()},
          {"packages", package_versions()}};
}

}  // namespace assay::bench
