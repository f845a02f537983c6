#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

// An empty optional is null.
template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& out, const std::optional<T>& value) {
    out = value ? json(*value) : json(nullptr);
  }
  static void from_json(const json& in, std::optional<T>& value) {
    value = in.is_null() ? std::nullopt : std::optional<T>(in.get<T>());
  }
};

namespace assay::bench {

using Json = nlohmann::json;

inline constexpr std::size_t kMaxJsonBytes = std::size_t{64} << 20;
inline constexpr std::size_t kMaxJsonDepth = 32;

// Reads strict JSON within those limits and with no repeated key, or throws InputError.
Json read_json(const std::filesystem::path& path);

// Strict JSON, even where a string holds bytes that are not UTF-8.
std::string to_text(const Json& value, int indent = -1);

}  // namespace assay::bench
