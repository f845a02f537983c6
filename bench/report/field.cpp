#include "bench/report/field.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "bench/report/exit.h"
#include "bench/report/text.h"

namespace assay::bench {
namespace {

std::string shown(const Json& value) {
  constexpr std::size_t kLongest = 60;
  if (value.is_structured()) return fmt::format("an {}", value.type_name());
  const std::string text = value.dump(-1, ' ', true);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

}  // namespace

Field::Field(const Json& document, const std::filesystem::path& file, const std::string& schema)
    : Field(document, file.string() + ": $") {
  const Field declared = at("schema");
  const std::string kind = schema.substr(0, schema.find('/') + 1);
  if (declared.text() == schema) return;
  declared.refuse(fmt::format("is {}, but this assay reads {}{}", shown(declared.json()), schema,
                              declared.text().starts_with(kind) ? "; use a newer assay" : ""));
}

void Field::refuse(const std::string& cause) const {
  throw InputError(printable(place_ + " " + cause));
}

void Field::expect(bool holds, const std::string& what) const {
  if (!holds) refuse(fmt::format("must be {}, but is {}", what, shown(*value_)));
}

Field Field::at(const char* key) const {
  if (!value_->is_object()) expect(false, "an object");
  const auto found = value_->find(key);
  if (found == value_->end()) refuse(fmt::format("lacks '{}'", key));
  return {*found, place_ + '.' + key};
}

std::optional<Field> Field::find(const char* key) const {
  if (!value_->is_object()) expect(false, "an object");
  const auto found = value_->find(key);
  if (found == value_->end() || found->is_null()) return std::nullopt;
  return Field(*found, place_ + '.' + key);
}

void Field::allow_only(const std::vector<std::string>& keys) const {
  expect(value_->is_object(), "an object");
  for (const auto& item : value_->items()) {
    if (std::find(keys.begin(), keys.end(), item.key()) != keys.end()) continue;
    refuse(fmt::format("has the unknown key {}; it may have {}", shown(item.key()),
                       fmt::join(keys, ", ")));
  }
}

Field Field::item(std::size_t index) const {
  return {(*value_)[index], fmt::format("{}[{}]", place_, index)};
}

std::vector<Field> Field::items() const {
  expect(value_->is_array(), "an array");
  constexpr std::size_t kMost = 1'000'000;  // Each Field holds the name of its place.
  if (value_->size() > kMost) refuse(fmt::format("has over {} entries", kMost));
  std::vector<Field> all;
  all.reserve(value_->size());
  for (std::size_t i = 0; i < value_->size(); ++i) all.push_back(item(i));
  return all;
}

std::vector<std::pair<std::string, Field>> Field::members() const {
  expect(value_->is_object(), "an object");
  std::vector<std::pair<std::string, Field>> all;
  for (const auto& [key, value] : value_->items())
    all.emplace_back(key, Field(value, place_ + '.' + key));
  return all;
}

std::string Field::text() const {
  expect(value_->is_string(), "text");
  return *value_;
}

std::string Field::one_of(const std::vector<std::string>& choices) const {
  if (std::find(choices.begin(), choices.end(), text()) == choices.end()) {
    expect(false, fmt::format("one of {}", fmt::join(choices, ", ")));
  }
  return text();
}

bool Field::flag() const {
  expect(value_->is_boolean(), "true or false");
  return *value_;
}

double Field::at_least(double least) const {
  if (!value_->is_number() || value_->get<double>() < least) {
    expect(false, least < 0 ? "a number" : fmt::format("a number of {:g} or more", least));
  }
  return *value_;
}

double Field::positive() const {
  expect(value_->is_number() && value_->get<double>() > 0, "a number above 0");
  return *value_;
}

int Field::count() const {
  const double value = at_least(1);
  expect(value == std::floor(value) && value <= 1e9, "a whole number up to 1e9");
  return static_cast<int>(value);
}

std::int64_t Field::bytes() const {
  expect(at_least(0) <= 1e18, "at most 1e18");
  return std::llround(value_->get<double>());
}

std::vector<double> Field::all_at_least(double least) const {
  expect(value_->is_array(), "an array");
  for (std::size_t i = 0; i < value_->size(); ++i) {
    const Json& number = (*value_)[i];
    if (!number.is_number() || number.get<double>() < least) item(i).at_least(least);
  }
  return *value_;
}

std::vector<double> Field::all_positive() const {
  expect(value_->is_array(), "an array");
  for (std::size_t i = 0; i < value_->size(); ++i) {
    const Json& number = (*value_)[i];
    if (!number.is_number() || number.get<double>() <= 0) item(i).positive();
  }
  return *value_;
}

}  // namespace assay::bench
