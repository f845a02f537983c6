#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "bench/report/json.h"

namespace assay::bench {

// A value in a user's JSON file. Asking it for what it is not throws an InputError that names the
// file, the place and the cause. The JSON must outlive it.
class Field {
 public:
  // The whole document, which must be an object that declares this schema.
  Field(const Json& document, const std::filesystem::path& file, const std::string& schema);
  Field(const Json& value, std::string place) : value_(&value), place_(std::move(place)) {}

  const Json& json() const { return *value_; }

  Field at(const char* key) const;
  // Nothing if the key is absent or null.
  std::optional<Field> find(const char* key) const;
  void allow_only(const std::vector<std::string>& keys) const;
  std::vector<Field> items() const;
  std::vector<std::pair<std::string, Field>> members() const;

  std::string text() const;
  std::string one_of(const std::vector<std::string>& choices) const;
  bool flag() const;
  double number() const { return at_least(std::numeric_limits<double>::lowest()); }
  double at_least(double least) const;
  double positive() const;
  int count() const;
  std::int64_t bytes() const;
  // An array of numbers, each checked as above.
  std::vector<double> all_at_least(double least) const;
  std::vector<double> all_positive() const;

  [[noreturn]] void refuse(const std::string& cause) const;

 private:
  Field item(std::size_t index) const;
  void expect(bool holds, const std::string& what) const;

  const Json* value_;
  std::string place_;
};

}  // namespace assay::bench
