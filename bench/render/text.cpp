#include "bench/render/text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <span>

#include "bench/report/json.h"

namespace assay::bench::render {
namespace {

bool is_hidden(unsigned code) {
  return (code < 0x20 && code != '\t' && code != '\n') || (code >= 0x7f && code <= 0x9f) ||
         (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069) ||
         code == 0xfffe || code == 0xffff;
}

int leading_ones(char byte) { return std::countl_one(static_cast<unsigned char>(byte)); }

}  // namespace

std::string visible(const std::string& text) {
  if (std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~'; })) return text;
  // A file's name need not be UTF-8. The JSON writer replaces the bytes that are not.
  const std::string valid = Json::parse(to_text(text));
  std::string shown;
  for (std::size_t at = 0; at < valid.size();) {
    const int ones = leading_ones(valid[at]), length = std::max(1, ones);
    unsigned code = valid[at] & (0x7f >> ones);
    for (int i = 1; i < length; ++i) code = code << 6 | (valid[at + i] & 0x3f);
    shown += is_hidden(code) ? fmt::format("\\u{:04x}", code) : valid.substr(at, length);
    at += length;
  }
  return shown;
}

std::string one_line(const std::string& text, std::size_t max_bytes) {
  std::string line = visible(text);
  std::ranges::replace_if(line, [](char c) { return c == '\n' || c == '\t'; }, ' ');
  if (line.size() <= max_bytes) return line;
  while (leading_ones(line[max_bytes]) == 1) --max_bytes;  // Not within a character.
  return line.substr(0, max_bytes) + "…";
}

std::string counted(std::size_t count, const std::string& noun, const std::string& plural) {
  const std::string many = plural.empty() ? noun + "s" : plural;
  return fmt::format("{} {}", fmt::group_digits(count), count == 1 ? noun : many);
}

std::string some_of(const std::vector<std::string>& names, std::size_t most) {
  const std::size_t shown = std::min(names.size(), most);
  return fmt::format("{}{}", fmt::join(std::span(names).first(shown), ", "),
                     shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "");
}

}  // namespace assay::bench::render
