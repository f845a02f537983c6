#include "bench/worker/verify/generator.h"

namespace assay::bench {
namespace {

// SplitMix64 (Steele, Lea and Flood), used as a function of its counter.
std::uint64_t mix(std::uint64_t key, std::uint64_t counter) {
  std::uint64_t z = key + (counter + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

double unit(std::uint64_t bits) {
  return static_cast<double>(static_cast<std::int64_t>(bits >> 11)) * 0x1p-53;
}

// The sum of eight uniform 16-bit numbers. A uniform fraction fills the gaps between the integers.
double normal(std::uint64_t key, std::uint64_t index) {
  constexpr std::uint64_t kPairs = 0x0000ffff0000ffff;
  constexpr double kMean = 8 * 32767.5 + 0.5;
  constexpr double kInverseDeviation = 1.224744871391589 / 65536;  // sqrt(12 / 8) / 2^16
  const std::uint64_t a = mix(key, 2 * index), b = mix(key, 2 * index + 1);
  const std::uint64_t pairs = (a & kPairs) + (a >> 16 & kPairs) + (b & kPairs) + (b >> 16 & kPairs);
  const auto sum = static_cast<std::int64_t>((pairs & 0xffffffff) + (pairs >> 32));
  return (static_cast<double>(sum) + unit(a * b) - kMean) * kInverseDeviation;
}

template <typename T>
void fill(const Stream& stream, std::int64_t begin, std::int64_t end, T* out) {
  const std::uint64_t key = mix(stream.seed, 0);
  for (std::int64_t i = begin; i < end; ++i) {
    const double draw = stream.normal ? normal(key, i) : unit(mix(key, i));
    out[i] = static_cast<T>(draw * stream.scale + stream.shift);
  }
}

}  // namespace

void generate(const Stream& stream, std::int64_t begin, std::int64_t end, float* out) {
  fill(stream, begin, end, out);
}

void generate(const Stream& stream, std::int64_t begin, std::int64_t end, double* out) {
  fill(stream, begin, end, out);
}

}  // namespace assay::bench
