#pragma once

#include <filesystem>

// Where the parts of assay are, found from the running program: SITE/torch_assay/bin/PROGRAM.
namespace assay::bench::installation {

std::filesystem::path site();
std::filesystem::path worker();

// ASSAY_PYTHON where that is a path, or else the Python that assay was built with.
std::filesystem::path python();

}  // namespace assay::bench::installation
