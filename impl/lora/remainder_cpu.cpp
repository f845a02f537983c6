// The merge kernel hands over a few rows at a time, while they are in the cache. Lost values are
// packed and unpacked 16 bytes at a time, by a byte shuffle that the mask's bits select. With
// AVX-512's VBMI2, one instruction does that for 32 values of 16 bits.

#define HWY_WANT_AVX3_DL

#include <hwy/base.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "assay/kernel/parallel.h"
#include "assay/lora/remainder.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "assay/lora/remainder_cpu.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace assay::lora::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr auto kKeys = [] {
  std::array<int16_t, kKeyPeriod> keys{};
  for (int place = 0; place < kKeyPeriod; ++place) keys[place] = word_key(place);
  return keys;
}();

uint32_t hash_row(const void* row, int64_t bytes) {
  uint32_t hash = 0;
  for (int64_t first = 0; first < bytes / 2; first += kKeyPeriod) {
    const auto* words = static_cast<const int16_t*>(row) + first;
    const int64_t count = std::min<int64_t>(kKeyPeriod, bytes / 2 - first);
    int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
    const hn::ScalableTag<int32_t> wide;
    const hn::Repartition<int16_t, decltype(wide)> d;
    const auto lanes = static_cast<int64_t>(hn::Lanes(d));
    auto sum = hn::Zero(wide), other = sum;
    for (; i + lanes <= count; i += lanes) {
      sum = hn::ReorderWidenMulAccumulate(wide, hn::LoadU(d, words + i), hn::LoadU(d, &kKeys[i]),
                                          sum, other);
    }
    hash += hn::GetLane(hn::SumOfLanes(wide, hn::Add(sum, other)));
#endif
    for (; i < count; ++i) hash += words[i] * kKeys[i];
  }
  return hash;
}

// For each pattern of lost elements in 16 bytes: where each byte of the result comes from, or 0x80.
template <int kBytes, bool kPacks>
constexpr auto kShuffles = [] {
  std::array<std::array<uint8_t, 16>, 1 << 16 / kBytes> table{};
  for (size_t pattern = 0; pattern < table.size(); ++pattern) {
    for (uint8_t& source : table[pattern]) source = 0x80;
    for (int spread = 0, packed = 0; spread < 16; ++spread) {
      if ((pattern >> spread / kBytes & 1) == 0) continue;
      table[pattern][kPacks ? packed : spread] = kPacks ? spread : packed;
      ++packed;
    }
  }
  return table;
}();

// Returns the end of the values, which may overwrite `old` from behind.
template <typename Bits>
char* pack(const Bits* old, const Bits* undone, int64_t columns, uint32_t* mask, char* values) {
  for (int64_t first = 0; first < columns; first += 32) {
#if HWY_TARGET == HWY_AVX3_DL
    if (sizeof(Bits) == 2 && first + 32 <= columns) {
      const __m512i before = _mm512_loadu_si512(old + first);
      const __mmask32 lost = _mm512_cmpneq_epi16_mask(before, _mm512_loadu_si512(undone + first));
      _mm512_storeu_si512(values, _mm512_maskz_compress_epi16(lost, before));
      values += hwy::PopCount(lost) * sizeof(Bits);
      mask[first / 32] = lost;
      continue;
    }
#endif
    uint32_t word = 0;
    int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
    const hn::Full128<Bits> d;
    const hn::Full128<uint8_t> bytes;
    if (first + 32 <= columns) {
#pragma GCC unroll 4
      for (; i < 32; i += 16 / sizeof(Bits)) {
        const auto before = hn::LoadU(d, old + first + i);
        uint8_t pattern[8];
        hn::StoreMaskBits(d, hn::Ne(before, hn::LoadU(d, undone + first + i)), pattern);
        const auto shuffle = hn::LoadU(bytes, kShuffles<sizeof(Bits), true>[pattern[0]].data());
        hn::StoreU(hn::TableLookupBytesOr0(hn::BitCast(bytes, before), shuffle), bytes,
                   reinterpret_cast<uint8_t*>(values));
        values += hwy::PopCount(pattern[0]) * sizeof(Bits);
        word |= uint32_t{pattern[0]} << i;
      }
    }
#endif
    for (; i < 32 && first + i < columns; ++i) {
      if (old[first + i] == undone[first + i]) continue;
      std::memmove(values, old + first + i, sizeof(Bits));
      values += sizeof(Bits);
      word |= 1U << i;
    }
    mask[first / 32] = word;
  }
  return values;
}

template <typename Bits>
const char* unpack(Bits* row, int64_t columns, const uint32_t* mask, const char* values,
                   const char* end) {
  for (int64_t first = 0; first < columns && values != end; first += 32) {
    const uint32_t word = mask[first / 32];
#if HWY_TARGET != HWY_SCALAR
    if (first + 32 <= columns && end - values >= int64_t{32 * sizeof(Bits)}) {
#if HWY_TARGET == HWY_AVX3_DL
      if constexpr (sizeof(Bits) == 2) {
        _mm512_storeu_si512(row + first,
                            _mm512_mask_expand_epi16(_mm512_loadu_si512(row + first), word,
                                                     _mm512_loadu_si512(values)));
        values += hwy::PopCount(word) * sizeof(Bits);
        continue;
      }
#endif
      constexpr int kLanes = 16 / sizeof(Bits);
      const hn::Full128<int8_t> d;
#pragma GCC unroll 4
      for (int i = 0; i < 32; i += kLanes) {
        const uint32_t pattern = word >> i & ((1U << kLanes) - 1);
        const auto load = [&](const void* from) {
          return hn::LoadU(d, static_cast<const int8_t*>(from));
        };
        const auto shuffle = load(kShuffles<sizeof(Bits), false>[pattern].data());
        const auto stays = hn::IfThenElseZero(hn::Lt(shuffle, hn::Zero(d)), load(row + first + i));
        hn::StoreU(hn::Or(stays, hn::TableLookupBytesOr0(load(values), shuffle)), d,
                   reinterpret_cast<int8_t*>(row + first + i));
        values += hwy::PopCount(pattern) * sizeof(Bits);
      }
      continue;
    }
#endif
    for (uint32_t rest = word; rest != 0; rest &= rest - 1, values += sizeof(Bits)) {
      const int64_t column = first + std::countr_zero(rest);
      if (column < columns) std::memcpy(row + column, values, sizeof(Bits));
    }
  }
  return values;
}

template <typename Body>
auto with_bits(int64_t bytes, const Body& body) {
  return bytes == 2 ? body(uint16_t{}) : bytes == 4 ? body(uint32_t{}) : body(uint64_t{});
}

char* pack_row(int64_t size, const void* old, const void* undone, int64_t columns, uint32_t* mask,
               char* values) {
  return with_bits(size, [&]<typename Bits>(Bits) {
    return pack(static_cast<const Bits*>(old), static_cast<const Bits*>(undone), columns, mask,
                values);
  });
}

const char* unpack_row(int64_t size, void* row, int64_t columns, const uint32_t* mask,
                       const char* values, const char* end) {
  return with_bits(size, [&]<typename Bits>(Bits) {
    return unpack(static_cast<Bits*>(row), columns, mask, values, end);
  });
}

int64_t count_bits(const uint32_t* mask, int64_t words) {
  int64_t count = 0;
  for (int64_t word = 0; word < words; ++word)
    count += static_cast<int64_t>(hwy::PopCount(mask[word]));
  return count;
}

}  // namespace
}  // namespace assay::lora::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace assay::lora {
namespace {

HWY_EXPORT(hash_row);
HWY_EXPORT(pack_row);
HWY_EXPORT(unpack_row);
HWY_EXPORT(count_bits);

char* row_of(const Bytes& bytes, int64_t row) {
  return static_cast<char*>(bytes.data) + row * bytes.stride;
}

}  // namespace

void hash_rows_cpu(const Bytes& bytes, uint32_t* hashes) {
  constexpr int64_t kGrainBytes = 1 << 17;
  parallel_for(bytes.rows, kGrainBytes / (bytes.length + 1) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      hashes[row] = HWY_DYNAMIC_DISPATCH(hash_row)(row_of(bytes, row), bytes.length);
    }
  });
}

std::vector<std::vector<char>> merge_reversibly_cpu(const Problem& problem, uint32_t* mask,
                                                    uint32_t* hashes) {
  const Bytes weight = bytes_of(problem);
  const int64_t size = weight.length / problem.columns, words = mask_words(problem.columns);
  std::vector<std::vector<char>> pieces((problem.rows + kStripRows - 1) / kStripRows);
  merge_strips_cpu(problem, /*undoes=*/true, [&](const Strip& strip) {
    // The values overwrite the old rows, always behind the place that is being read.
    char* end = strip.old;
    for (int64_t i = 0, row = strip.first_row; i < strip.rows; ++i, ++row) {
      end = HWY_DYNAMIC_DISPATCH(pack_row)(size, strip.old + i * strip.stride,
                                           strip.undone + i * strip.stride, problem.columns,
                                           mask + row * words, end);
      hashes[row] = HWY_DYNAMIC_DISPATCH(hash_row)(row_of(weight, row), weight.length);
    }
    pieces[strip.first_row / kStripRows].assign(strip.old, end);
  });
  return pieces;
}

void revert_cpu(const Problem& problem, const uint32_t* mask, const void* values, int64_t count) {
  const Bytes weight = bytes_of(problem);
  const int64_t size = weight.length / problem.columns, words = mask_words(problem.columns);
  std::vector<int64_t> starts{0};
  for (int64_t row = 0; row < problem.rows; row += kStripRows) {
    const int64_t rows = std::min(kStripRows, problem.rows - row);
    starts.push_back(starts.back() +
                     HWY_DYNAMIC_DISPATCH(count_bits)(mask + row * words, rows * words));
  }
  if (starts.back() != count)
    throw std::invalid_argument("revert: needs a value for each bit of the mask");
  const auto* all = static_cast<const char*>(values);
  merge_strips_cpu(problem, /*undoes=*/false, [&](const Strip& strip) {
    const char* next = all + starts[strip.first_row / kStripRows] * size;
    for (int64_t row = strip.first_row; row < strip.first_row + strip.rows; ++row) {
      next = HWY_DYNAMIC_DISPATCH(unpack_row)(size, row_of(weight, row), problem.columns,
                                              mask + row * words, next, all + count * size);
    }
  });
}

}  // namespace assay::lora
#endif
