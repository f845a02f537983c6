#pragma once

#include <string>
#include <vector>

// Text for a terminal of 100 columns.
namespace assay::bench::render {

using Cells = std::vector<std::string>;

// Lines up the cells in columns. Those from `first_numeric` on are aligned to the right. The widest
// of the others are wrapped until the table fits.
std::string columns(const std::vector<Cells>& lines, std::size_t first_numeric);

// `lead` starts the first line, and as many spaces start the others.
std::string paragraph(const std::string& lead, const std::string& text);

}  // namespace assay::bench::render
