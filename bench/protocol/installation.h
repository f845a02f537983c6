#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

// Where the parts of assay are, found from the running program: SITE/torch_assay/bin/PROGRAM.
namespace assay::bench::installation {

std::filesystem::path site();

// The command that starts a worker, and the variables that it needs.
std::vector<std::string> worker(const std::vector<std::string>& arguments);
std::map<std::string, std::string> worker_variables();

// ASSAY_PYTHON where that is a path, or else the Python that assay was built with.
std::filesystem::path python();

}  // namespace assay::bench::installation
