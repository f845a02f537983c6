#include "reference/interpreter.h"

#include <pybind11/embed.h>

#include <cstdio>
#include <cstdlib>

namespace assay::reference {

namespace py = pybind11;

void start_interpreter(const std::filesystem::path& python, const std::filesystem::path& site) {
  PyConfig config;
  PyConfig_InitPythonConfig(&config);
  config.install_signal_handlers = 0;
  config.parse_argv = 0;
  PyConfig_SetBytesString(&config, &config.executable, python.c_str());
  const char* const argv[] = {"assay"};
  py::initialize_interpreter(&config, 1, argv, /*add_program_dir_to_path=*/false);
  py::module_::import("sys").attr("path").attr("insert")(0, site.string());
}

void exit_interpreter(int status) {
  py::module_::import("atexit").attr("_run_exitfuncs")();
  for (const char* stream : {"stdout", "stderr"}) {
    py::module_::import("sys").attr(stream).attr("flush")();
  }
  std::fflush(nullptr);
  std::_Exit(status);
}

}  // namespace assay::reference
