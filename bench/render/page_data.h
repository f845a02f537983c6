#pragma once

#include "bench/render/dossier.h"

namespace assay::bench::render {

// What the page's scripts draw. Every statistic is computed here: they only lay it out.
// A figure is [value] or [value, low, high], or null where there is none.
Json page_data(const Dossier& dossier);

}  // namespace assay::bench::render
