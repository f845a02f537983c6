#include "bench/report/json.h"

#include <fmt/format.h>

#include <vector>

#include "bench/report/exit.h"
#include "bench/report/files.h"

namespace assay::bench {
namespace {

// Builds a document, but refuses what the parser would accept: deep nesting, a key that would
// silently replace another, and so many small values that they would fill the memory.
class Builder : public nlohmann::json_sax<Json> {
 public:
  explicit Builder(Json& document) : slot_(&document) {}

  std::string problem;

  bool null() override { return put(nullptr); }
  bool boolean(bool value) override { return put(value); }
  bool number_integer(number_integer_t value) override { return put(value); }
  bool number_unsigned(number_unsigned_t value) override { return put(value); }
  bool number_float(number_float_t value, const string_t&) override { return put(value); }
  bool string(string_t& value) override { return put(value); }
  bool binary(binary_t&) override { return false; }
  bool start_object(std::size_t) override { return enter(Json::object()); }
  bool start_array(std::size_t) override { return enter(Json::array()); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(string_t& name) override {
    const auto [entry, is_new] = open_.back()->get_ref<Json::object_t&>().try_emplace(name);
    slot_ = &entry->second;
    return is_new ? spend(kNodeBytes) : refuse(fmt::format("key '{}' appears twice", name));
  }
  bool parse_error(std::size_t, const std::string&, const Json::exception& error) override {
    const std::string message = error.what();
    return refuse("not valid JSON (UTF-8, with no NaN or Infinity):" +
                  message.substr(message.find(']') + 1));
  }

 private:
  // Roughly what a value takes in a growing array, and what a key, text or container adds.
  static constexpr std::size_t kValueBytes = 32, kNodeBytes = 64;
  static constexpr std::size_t kMostBytes = 8 * kMaxJsonBytes;

  bool spend(std::size_t bytes) {
    return (spent_ += bytes) <= kMostBytes ||
           refuse(fmt::format("it has too many values to fit in {} MiB", kMostBytes >> 20));
  }
  bool put(Json value) {
    if (!open_.empty() && open_.back()->is_array()) slot_ = &open_.back()->emplace_back();
    *slot_ = std::move(value);
    return spend(kValueBytes + (slot_->is_structured() || slot_->is_string() ? kNodeBytes : 0));
  }
  bool enter(Json empty) {
    if (!put(std::move(empty))) return false;
    open_.push_back(slot_);
    return open_.size() <= kMaxJsonDepth ||
           refuse(fmt::format("nested deeper than {} levels", kMaxJsonDepth));
  }
  bool leave() {
    open_.pop_back();
    return true;
  }
  bool refuse(std::string why) {
    problem = std::move(why);
    return false;
  }

  Json* slot_;
  std::vector<Json*> open_;
  std::size_t spent_ = 0;
};

}  // namespace

Json read_json(const std::filesystem::path& path) {
  const std::string text = read_file(path, kMaxJsonBytes);
  // The parser would take it for the end of the file.
  if (text.find('\0') != std::string::npos) {
    throw InputError(path.string() + ": not valid JSON: it has a zero byte; save it as UTF-8");
  }
  Json document;
  if (Builder builder(document); !Json::sax_parse(text, &builder)) {
    throw InputError(fmt::format("{}: {}", path.string(), builder.problem));
  }
  return document;
}

std::string to_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace assay::bench
