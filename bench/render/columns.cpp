#include "bench/render/columns.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "bench/report/text.h"

namespace assay::bench::render {
namespace {

constexpr std::size_t kWidth = 100, kGap = 2, kNarrowest = 16;

// At spaces where it has them, and never within a character. Further lines start with `indent`.
Cells wrapped(std::string text, std::size_t width, const std::string& indent) {
  Cells lines;
  while (text.size() > width) {
    std::size_t end = text.rfind(' ', width);
    if (end == std::string::npos || end < width / 3) end = width;
    while (end > width / 3 && (text[end] & 0xC0) == 0x80) --end;
    lines.push_back(text.substr(0, end));
    text.replace(0, end + (text[end] == ' ' ? 1 : 0), indent);
  }
  lines.push_back(text);
  return lines;
}

std::vector<std::size_t> widths_of(const std::vector<Cells>& lines, std::size_t first_numeric) {
  std::vector<std::size_t> widths;
  for (const Cells& line : lines) {
    widths.resize(std::max(widths.size(), line.size()));
    for (std::size_t i = 0; i < line.size(); ++i) {
      widths[i] = std::max(widths[i], std::min(line[i].size(), kWidth));
    }
  }
  while (std::reduce(widths.begin(), widths.end()) + kGap * widths.size() > kWidth + kGap) {
    std::size_t& widest = *std::max_element(widths.begin(), widths.begin() + first_numeric);
    if (widest <= kNarrowest) break;
    --widest;
  }
  return widths;
}

}  // namespace

std::string columns(const std::vector<Cells>& lines, std::size_t first_numeric) {
  const std::vector<std::size_t> widths = widths_of(lines, first_numeric);
  std::string text;
  for (const Cells& line : lines) {
    std::vector<Cells> cells;
    std::size_t height = 1;
    for (std::size_t i = 0; i < line.size(); ++i) {
      height = std::max(height,
                        cells.emplace_back(wrapped(printable(line[i]), widths[i], "    ")).size());
    }
    for (std::size_t down = 0; down < height; ++down) {
      for (std::size_t i = 0; i < cells.size(); ++i) {
        const std::string piece = down < cells[i].size() ? cells[i][down] : "";
        text += i < first_numeric ? fmt::format("{:<{}}  ", piece, widths[i])
                                  : fmt::format("{:>{}}  ", piece, widths[i]);
      }
      text.erase(text.find_last_not_of(' ') + 1);
      text += '\n';
    }
  }
  return text;
}

std::string paragraph(const std::string& lead, const std::string& text) {
  std::string lines;
  for (const std::string& line :
       wrapped(lead + printable(text), kWidth, std::string(lead.size(), ' '))) {
    lines += line + '\n';
  }
  return lines;
}

}  // namespace assay::bench::render
