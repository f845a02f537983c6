#pragma once

#include <cstdint>
#include <string>

#include "bench/report/json.h"

namespace assay::bench {

// How a check failed. reports/report.schema.json says what each means.
enum class Kind : std::uint8_t {
  kNone,
  kValue,
  kNotFinite,
  kForm,
  kRaised,
  kNotRaised,
  kLaterCall,
  kSideEffect,
  kUnfinished,
  kRanksDiffer,
  kTooFast,
  kCatalog,
  kCrash,
  kHang,
  kMemoryCap,
  kLoading,
  kHarness
};

NLOHMANN_JSON_SERIALIZE_ENUM(Kind, {{Kind::kNone, nullptr},
                                    {Kind::kValue, "value"},
                                    {Kind::kNotFinite, "not_finite"},
                                    {Kind::kForm, "form"},
                                    {Kind::kRaised, "raised"},
                                    {Kind::kNotRaised, "not_raised"},
                                    {Kind::kLaterCall, "later_call"},
                                    {Kind::kSideEffect, "side_effect"},
                                    {Kind::kUnfinished, "unfinished"},
                                    {Kind::kRanksDiffer, "ranks_differ"},
                                    {Kind::kTooFast, "too_fast"},
                                    {Kind::kCatalog, "catalog"},
                                    {Kind::kCrash, "crash"},
                                    {Kind::kHang, "hang"},
                                    {Kind::kMemoryCap, "memory_cap"},
                                    {Kind::kLoading, "loading"},
                                    {Kind::kHarness, "harness"}})

struct Problem {
  Kind kind = Kind::kNone;
  std::string text;     // For people alone.
  std::string subject;  // The part of the result, the exception or the signal, if there is one.

  explicit operator bool() const { return kind != Kind::kNone; }
  // Equal for problems that suggest the same mistake, and empty for none.
  std::string signature() const { return *this ? Json(kind).get<std::string>() + subject : ""; }
  bool was_stopped() const { return kind == Kind::kHang || kind == Kind::kMemoryCap; }
  void keep_first(Problem another) {
    if (!*this) *this = std::move(another);
  }
};

}  // namespace assay::bench
