#pragma once

#include <string>

#include "bench/render/dossier.h"

// Each gives the whole text of a file.
namespace assay::bench::render {

// One page that needs no other file and no network.
std::string as_html(const Dossier& dossier);

// GitHub's dialect, short enough for one comment.
std::string as_markdown(const Dossier& dossier);

// A test case for each check and for each finding of the gate.
std::string as_junit(const Dossier& dossier);

}  // namespace assay::bench::render
