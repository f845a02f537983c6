#pragma once

#include <filesystem>

namespace assay::reference {

// Starts the embedded interpreter as the program `python`, so that it has that environment's
// packages, with `site` first on its path. It is never finalised: Torch does not survive that.
void start_interpreter(const std::filesystem::path& python, const std::filesystem::path& site);

// Runs Python's exit handlers, flushes its streams, and ends the process.
[[noreturn]] void exit_interpreter(int status);

}  // namespace assay::reference
