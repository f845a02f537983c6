#include "assay/loading/safetensors_header.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>
#include <utility>

namespace assay {
namespace {

using Json = nlohmann::json;
using std::to_string;

constexpr uint64_t kLargest = std::numeric_limits<int64_t>::max();
constexpr int kDeepest = 128;

int bits_of(const std::string& dtype) {
  static const std::map<std::string, int> kBits{
      {"F4", 4},   {"F6_E2M3", 6},     {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
      {"I8", 8},   {"F8_E5M2", 8},     {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
      {"I16", 16}, {"F8_E5M2FNUZ", 8}, {"U16", 16},    {"F16", 16},    {"BF16", 16},
      {"I32", 32}, {"U32", 32},        {"F32", 32},    {"C64", 64},    {"F64", 64},
      {"I64", 64}, {"U64", 64}};
  const auto found = kBits.find(dtype);
  return found == kBits.end() ? 0 : found->second;
}

std::string in_quotes(const std::string& text) {
  const std::string start = text.size() > 200 ? text.substr(0, 200) + "..." : text;
  return Json(start).dump(-1, ' ', false, Json::error_handler_t::replace);
}

void check_size(const std::string& name, const StoredEntry& entry) {
  const auto refuse = [&](const std::string& why) {
    throw CheckpointError("tensor " + in_quotes(name) + " " + why);
  };
  uint64_t bits = bits_of(entry.dtype);
  if (bits == 0) refuse("has the unknown dtype " + in_quotes(entry.dtype));
  // Torch computes strides for an empty tensor too, so its other sizes must not overflow either.
  for (const int64_t size : entry.shape) {
    if (__builtin_mul_overflow(bits, std::max<int64_t>(size, 1), &bits)) {
      refuse("has a shape whose size overflows");
    }
  }
  if (std::count(entry.shape.begin(), entry.shape.end(), 0) > 0) bits = 0;
  if (bits % 8 != 0) refuse("does not fill a whole number of bytes");
  if (entry.end - entry.begin != static_cast<int64_t>(bits / 8)) {
    refuse("needs " + to_string(bits / 8) +
           " bytes for its shape and dtype, but its offsets are [" + to_string(entry.begin) + ", " +
           to_string(entry.end) + "]");
  }
}

void check_coverage(const SafetensorsHeader& header, uint64_t data_bytes) {
  std::vector<std::tuple<int64_t, int64_t, const std::string*>> spans;
  spans.reserve(header.tensors.size());
  for (const auto& [name, entry] : header.tensors)
    spans.emplace_back(entry.begin, entry.end, &name);
  std::stable_sort(spans.begin(), spans.end(), [](const auto& a, const auto& b) {
    return std::tie(std::get<0>(a), std::get<1>(a)) < std::tie(std::get<0>(b), std::get<1>(b));
  });
  int64_t covered = 0;
  for (const auto& [begin, end, name] : spans) {
    if (begin < covered) throw CheckpointError("tensor " + in_quotes(*name) + " overlaps another");
    if (begin > covered) throw CheckpointError("there is a hole before tensor " + in_quotes(*name));
    covered = end;
  }
  if (static_cast<uint64_t>(covered) > data_bytes) {
    throw CheckpointError("it is truncated: its header describes " + to_string(covered) +
                          " bytes of data, and it has " + to_string(data_bytes));
  }
  if (static_cast<uint64_t>(covered) < data_bytes) {
    throw CheckpointError(to_string(data_bytes - covered) +
                          " bytes at its end belong to no tensor");
  }
}

// Builds the header as the JSON streams by, so memory follows the tensors and not the text.
class Reader : public nlohmann::json_sax<Json> {
 public:
  SafetensorsHeader header;

  bool null() override { return (depth_ == 1 && in_metadata()) || other(); }
  bool boolean(bool) override { return other(); }
  bool number_integer(number_integer_t) override { return other(); }
  bool number_float(number_float_t, const string_t&) override { return other(); }
  bool binary(binary_t&) override { return other(); }

  bool number_unsigned(number_unsigned_t value) override {
    if (depth_ != 3 || ignoring() || value > kLargest) return other();
    std::vector<int64_t>& list = field_ == "shape" ? entry_.shape : offsets_;
    if (list.size() == kMaxStoredDimensions) {
      refuse("has more than " + to_string(kMaxStoredDimensions) + " numbers in " + field_);
    }
    list.push_back(static_cast<int64_t>(value));
    return true;
  }

  bool string(string_t& value) override {
    if (depth_ != 2 || ignoring() || !(in_metadata() || field_ == "dtype")) return other();
    (in_metadata() ? header.metadata[field_] : entry_.dtype) = std::move(value);
    return true;
  }

  bool key(string_t& text) override {
    if (depth_ == 1) {
      name_ = std::move(text);
      if (in_metadata() ? std::exchange(has_metadata_, true) : header.tensors.contains(name_)) {
        refuse("appears twice");
      }
    } else if (depth_ == 2) {
      field_ = std::move(text);
      if (!fields_.insert(field_).second) refuse("has " + in_quotes(field_) + " twice");
    }
    return true;
  }

  bool start_object(size_t) override { return descend(depth_ < 2); }
  bool start_array(size_t) override {
    return descend(depth_ == 2 && !in_metadata() && field_ != "dtype");
  }
  bool end_array() override {
    --depth_;
    return true;
  }
  bool end_object() override {
    if (--depth_ != 1) return true;
    if (!in_metadata()) finish_tensor();
    fields_.clear();
    return true;
  }

  bool parse_error(size_t position, const std::string&, const Json::exception&) override {
    throw CheckpointError("its header is not valid JSON in UTF-8, at byte " + to_string(position));
  }

 private:
  bool in_metadata() const { return name_ == "__metadata__"; }

  // Inside a tensor's field that this version of the format does not know.
  bool ignoring() const {
    return depth_ >= 2 && !in_metadata() && field_ != "dtype" && field_ != "shape" &&
           field_ != "data_offsets";
  }

  [[noreturn]] void refuse(const std::string& why) const {
    throw CheckpointError("in its header, " + in_quotes(name_) + " " + why);
  }

  // A value that has no place here.
  bool other() const {
    if (ignoring()) return true;
    if (depth_ == 0) throw CheckpointError("its header is not a JSON object");
    if (depth_ == 1) refuse("is not an object");
    refuse("needs " + in_quotes(field_) + " to be " +
           (in_metadata() || field_ == "dtype" ? "a string" : "a list of 63-bit whole numbers"));
  }

  bool descend(bool expected) {
    if (!expected) other();
    if (++depth_ > kDeepest) refuse("is nested deeper than " + to_string(kDeepest) + " levels");
    return true;
  }

  void finish_tensor() {
    for (const char* field : {"dtype", "shape", "data_offsets"}) {
      if (!fields_.contains(field)) refuse(std::string("has no ") + field);
    }
    if (offsets_.size() != 2) refuse("needs two data_offsets");
    entry_.begin = offsets_[0];
    entry_.end = offsets_[1];
    offsets_.clear();
    check_size(name_, entry_);
    header.tensors.emplace(name_, std::exchange(entry_, {}));
  }

  int depth_ = 0;  // 1 among the names, 2 among a tensor's fields, 3 in a list.
  bool has_metadata_ = false;
  std::string name_, field_;
  std::set<std::string> fields_;
  StoredEntry entry_;
  std::vector<int64_t> offsets_;
};

}  // namespace

uint64_t safetensors_header_length(std::string_view start, uint64_t file_bytes) {
  if (start.size() < 8) {
    throw CheckpointError("it is truncated: it has only " + to_string(start.size()) + " bytes");
  }
  uint64_t length = 0;
  for (int byte = 7; byte >= 0; --byte) length = length << 8 | static_cast<uint8_t>(start[byte]);
  if (length <= kMaxHeaderBytes) {
    if (length + 8 <= file_bytes) return length;
    throw CheckpointError("it is truncated: its header alone has " + to_string(length) +
                          " bytes, and the file has " + to_string(file_bytes));
  }
  if (start.find("git-lfs") != std::string_view::npos) {
    throw CheckpointError("it is a Git LFS pointer, not the data; run `git lfs pull`");
  }
  throw CheckpointError("it is not a safetensors file: its header would have " + to_string(length) +
                        " bytes, and the limit is " + to_string(kMaxHeaderBytes));
}

SafetensorsHeader parse_safetensors_header(std::string_view json, uint64_t data_bytes) {
  // The JSON parser would take these for the start and the end of the text.
  if (json.starts_with('\xef') || json.find('\0') != std::string_view::npos) {
    throw CheckpointError("its header is not valid JSON: it has a byte-order mark or a zero byte");
  }
  Reader reader;
  Json::sax_parse(json, &reader);
  check_coverage(reader.header, data_bytes);
  return std::move(reader.header);
}

}  // namespace assay
