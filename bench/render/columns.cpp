#include "bench/render/columns.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "bench/report/text.h"

namespace assay::bench::render {
namespace {

constexpr std::size_t kWidth = 100, kGap = 2, kNarrowest = 16;

// At spaces. Only a word of over `longest` is cut, and never within a character. Further lines
// start with `indent`.
Cells wrapped(std::string text, std::size_t width, std::size_t longest, const std::string& indent) {
  Cells lines;
  while (text.size() > width) {
    std::size_t end = text.rfind(' ', width);
    if (end == std::string::npos || end <= text.find_first_not_of(' ')) {
      end = std::min(text.find(' ', width), longest);
      if (end >= text.size()) break;
    }
    while (end > width && (text[end] & 0xC0) == 0x80) --end;
    lines.push_back(text.substr(0, end));
    text.replace(0, text.find_first_not_of(' ', end), indent);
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
    std::string current;
    std::size_t start = 0;
    const auto finish = [&] {
      text += current.substr(0, current.find_last_not_of(' ') + 1) + '\n';
      current.clear();
    };
    // What does not fit moves the rest of its row down, so a row's numbers follow all of its name.
    for (std::size_t i = 0; i < line.size(); start += widths[i++] + kGap) {
      if (line[i].empty()) continue;
      const std::size_t room = std::max(kWidth - std::min(start, kWidth), widths[i] + 4);
      for (const std::string& piece : wrapped(printable(line[i]), widths[i], room, "    ")) {
        if (!current.empty() && current.size() + kGap > start) finish();
        current.resize(
            i < first_numeric ? start : start + widths[i] - std::min(widths[i], piece.size()), ' ');
        current += piece;
      }
    }
    finish();
  }
  return text;
}

std::string paragraph(const std::string& lead, const std::string& text) {
  std::string lines;
  for (const std::string& line :
       wrapped(lead + printable(text), kWidth - 4, kWidth, std::string(lead.size(), ' '))) {
    lines += line + '\n';
  }
  return lines;
}

}  // namespace assay::bench::render
