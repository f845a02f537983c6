#pragma once

#include <cstddef>
#include <cstdint>

// One thread's vector units at full speed, for the floors. Pointers are aligned to
// kStreamBlock, and sizes are multiples of it.
namespace assay::bench {

inline constexpr std::size_t kStreamBlock = 4096;

// Returns the sum of the words, so that no read can be optimised away.
std::uint64_t stream_read(const std::uint64_t* words, std::size_t bytes);

// Its stores bypass the cache, so that the destination is not read first.
void stream_copy(const std::uint64_t* from, std::uint64_t* to, std::size_t bytes);

}  // namespace assay::bench
