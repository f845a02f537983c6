#include "bench/report/json.h"

#include <fmt/format.h>

#include <set>
#include <vector>

#include "bench/cli/exit.h"
#include "bench/report/files.h"

namespace assay::bench {
namespace {

// Refuses what the parser would accept: deep nesting, and a key that would silently replace
// another.
class Screen : public nlohmann::json_sax<Json> {
 public:
  std::string problem;

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(std::size_t) override { return enter(); }
  bool start_array(std::size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(string_t& name) override {
    return keys_.back().insert(name).second || refuse(fmt::format("key '{}' appears twice", name));
  }
  bool parse_error(std::size_t, const std::string&, const Json::exception& error) override {
    const std::string message = error.what();
    return refuse("not valid JSON:" + message.substr(message.find(']') + 1));
  }

 private:
  bool enter() {
    keys_.emplace_back();
    return keys_.size() <= kMaxJsonDepth ||
           refuse(fmt::format("nested deeper than {} levels", kMaxJsonDepth));
  }
  bool leave() {
    keys_.pop_back();
    return true;
  }
  bool refuse(std::string why) {
    problem = std::move(why);
    return false;
  }

  std::vector<std::set<std::string>> keys_;
};

}  // namespace

Json read_json(const std::filesystem::path& path) {
  const std::string text = read_file(path, kMaxJsonBytes);
  if (Screen screen; !Json::sax_parse(text, &screen)) {
    throw InputError(fmt::format("{}: {}", path.string(), screen.problem));
  }
  return Json::parse(text);
}

std::string to_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace assay::bench
