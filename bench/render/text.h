#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "bench/report/text.h"

// Names and reasons come from files that anyone may have written. These make them fit to show.
namespace assay::bench::render {

// Valid UTF-8 that XML 1.0 allows. Control characters other than tab and newline, and those that
// break or reorder a line unseen, are spelt out, as in \u001b.
std::string visible(const std::string& text);

// The same on one line, cut to about `max_bytes` with an ellipsis.
std::string one_line(const std::string& text, std::size_t max_bytes = std::string::npos);

// "1 check", "5,000 checks".
std::string counted(std::size_t count, const std::string& noun, const std::string& plural = "");

// "a, b and 3 more".
std::string some_of(const std::vector<std::string>& names, std::size_t most);

}  // namespace assay::bench::render
