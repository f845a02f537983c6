#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "assay/grads/grads.h"
#include "assay/grads/kernel.h"

// A few numbers that stand for many gradients, from which other ranks get their norm, and can tell
// whether theirs are copies.
namespace assay::grads {

// Hashes have 53 bits, so that they travel as doubles.
using Hash = uint64_t;
Hash hash_of(uint64_t first, uint64_t second);

// What one rank holds of one gradient.
struct Part {
  const Gradient* gradient;
  at::Tensor numbers;
  Hash name;  // The same for all shards of the gradient.

  // The same for all copies of this shard.
  Hash id() const { return hash_of(name, gradient->shard); }
};

using Parts = std::span<const Part* const>;

// The same on ranks that hold copies of just these parts, in any order.
Hash key_of(Parts parts);

struct Summary {
  double key;        // 0 where a rank has no more summaries.
  double epsilon;    // Of the coarsest dtype.
  double underflow;  // The squares of a unit in the last place of zero, for every element.
  // The sketch of kernel.h. Norms alone are alike for experts that have nothing in common.
  double squares;
  std::array<double, kSlots> sketch;

  // How far these are from being copies, where over 1 is more than rounding can explain. `norm` is
  // that of all gradients.
  double disagreement(const Summary& other, double norm) const;
};

inline constexpr int64_t kSummaryLength = sizeof(Summary) / sizeof(double);

// A Summary as a float64 vector on `device`. It does not wait for that device.
at::Tensor summarize(Parts parts, at::Device device);

}  // namespace assay::grads
