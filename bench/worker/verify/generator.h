#pragma once

#include <cstdint>

namespace assay::bench {

// Element `i` of a stream depends on the seed and on `i` alone, and comes from integer arithmetic
// and one rounded multiply and add. So its bits are the same on every platform and thread count.
// Changing this changes every input, and so every golden.
struct Stream {
  std::uint64_t seed;
  bool normal;  // Mean 0 and variance 1, nearly Gaussian and within ±4.9. Else uniform in [0, 1).
  double scale;
  double shift;
};

void generate(const Stream& stream, std::int64_t begin, std::int64_t end, float* out);
void generate(const Stream& stream, std::int64_t begin, std::int64_t end, double* out);

}  // namespace assay::bench
