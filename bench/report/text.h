#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <string>

namespace assay::bench {

// The text with control characters replaced, so that a user's text cannot drive the terminal.
inline std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < 32 || c == 127; }, ' ');
  return text;
}

// A ratio as a change: 1.15 is "+15.0%".
inline std::string percent_change(double ratio) {
  return fmt::format("{:+.1f}%", (ratio - 1) * 100);
}

}  // namespace assay::bench
