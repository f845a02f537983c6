#pragma once

#include <cstddef>
#include <cstdint>

namespace assay::bench {

inline constexpr std::size_t kPaceBytes = 8 << 20;

// How fast the processor is at this moment. On a shared machine that changes by tens of percent
// from one second to the next, and differently for arithmetic, memory and synchronisation. So this
// times a small fixed job of each kind, and returns the geometric mean of their seconds and
// `flush_seconds`. `cold` is kPaceBytes of aligned memory that no cache holds.
//
// Reports compare through this figure: a change to the jobs needs a new key in the report.
double pace_seconds(const std::uint64_t* cold, double flush_seconds);

}  // namespace assay::bench
