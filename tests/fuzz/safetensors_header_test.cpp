#include <gmock/gmock.h>

#include <random>

#include "tests/fuzz/safetensors_target.h"

namespace assay {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::string tensor(const std::string& name, const std::string& shape, const std::string& offsets,
                   const std::string& dtype = "F32") {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + offsets + "]}";
}

// A matrix at an odd offset, a scalar, and an empty tensor: 29 bytes.
std::string valid_header() {
  return R"({"__metadata__":{"format":"pt"},)" + tensor("matrix", "2,3", "1,25") + "," +
         tensor("byte", "1", "0,1", "U8") + "," + tensor("scalar", "", "25,29") + "," +
         tensor("empty", "0,7", "25,25") + "}   ";
}

TEST(SafetensorsHeader, EmptyScalarAndUnalignedTensorsAreLegal) {
  const SafetensorsHeader header = parse_safetensors_header(valid_header(), 29);
  EXPECT_EQ(header.tensors.size(), 4);
  EXPECT_THAT(header.tensors.at("matrix").shape, ElementsAre(2, 3));
  EXPECT_EQ(header.tensors.at("matrix").begin, 1);
  EXPECT_THAT(header.tensors.at("scalar").shape, ElementsAre());
  EXPECT_EQ(header.metadata.at("format"), "pt");
}

TEST(SafetensorsHeader, UnknownFieldsAreIgnored) {
  const auto header = parse_safetensors_header(
      R"({"a":{"new":[{"shape":[-1]}],"data_offsets":[0,2],"shape":[2],"dtype":"I8"}})", 2);
  EXPECT_THAT(header.tensors.at("a").shape, ElementsAre(2));
}

TEST(SafetensorsHeader, EachBrokenRuleIsNamed) {
  const std::string a = tensor("a", "1", "0,4");
  const std::tuple<std::string, int, std::string> cases[] = {
      {a + "," + a, 4, R"("a" appears twice)"},
      {a + "," + tensor("b", "1", "2,6"), 6, R"("b" overlaps)"},
      {a + "," + tensor("b", "1", "8,12"), 12, R"(hole before tensor "b")"},
      {a, 3, "truncated"},
      {a, 9, "5 bytes at its end"},
      {tensor("a", "2", "0,4"), 4, "needs 8 bytes"},
      {tensor("a", "0", "4,0"), 4, "offsets are [4, 0]"},
      {tensor("a", "4294967296,4294967296", "0,0"), 0, "overflows"},
      {tensor("a", "0,4294967296,4294967296", "0,0"), 0, "overflows"},
      {tensor("a", "-1", "0,4"), 4, "whole numbers"},
      {tensor("a", "1.0", "0,4"), 4, "whole numbers"},
      {tensor("a", "[1]", "0,4"), 4, "whole numbers"},
      {tensor("a", "1", "0,4,4"), 4, "two data_offsets"},
      {tensor("a", "1", "0,4", "F33"), 4, R"(unknown dtype "F33")"},
      {tensor("a", "3", "0,2", "F4"), 2, "whole number of bytes"},
      {tensor("\xff", "1", "0,4"), 4, "UTF-8"},
      {R"("a":{"dtype":"U8","shape":[]})", 1, "no data_offsets"},
      {R"("a":{"dtype":"U8","dtype":"I8"})", 1, R"("dtype" twice)"},
      {R"("a":[])", 0, "not an object"},
      {R"("__metadata__":{"step":1})", 0, "a string"},
      {R"("a":{"new":)" + std::string(1'000'000, '['), 0, "nested deeper"},
      {std::string("}\0{", 3), 0, "zero byte"}};
  for (const auto& [members, data_bytes, cause] : cases) {
    EXPECT_THAT([&] { parse_safetensors_header("{" + members + "}", data_bytes); },
                ThrowsMessage<CheckpointError>(HasSubstr(cause)));
  }
}

TEST(SafetensorsHeader, TheLengthIsCheckedBeforeAnythingIsRead) {
  const std::string at_limit("\x00\xe1\xf5\x05\0\0\0\0", 8),
      past_limit("\x01\xe1\xf5\x05\0\0\0\0", 8);
  EXPECT_EQ(safetensors_header_length(at_limit, 1 << 30), 100'000'000);
  const std::tuple<std::string, int, std::string> cases[] = {
      {past_limit, 1 << 30, "the limit is 100000000"},
      {at_limit, 1000, "truncated"},
      {"", 0, "truncated"},
      {"version https://git-lfs.github.com/spec/v1\n", 130, "Git LFS pointer"}};
  for (const auto& [start, file_bytes, cause] : cases) {
    EXPECT_THAT([&] { safetensors_header_length(start, file_bytes); },
                ThrowsMessage<CheckpointError>(HasSubstr(cause)));
  }
}

TEST(SafetensorsHeader, SeededMutationsAreAcceptedSoundlyOrRefused) {
  const std::string words[] = {"0",
                               "1",
                               "9",
                               "-",
                               ",",
                               "[",
                               "]",
                               "{",
                               "}",
                               "\"",
                               ":",
                               "null",
                               "F4",
                               " ",
                               "",
                               "\xff",
                               "9223372036854775807",
                               "__metadata__"};
  std::mt19937 random(1);
  int accepted = 0;
  constexpr int kTrials = 10'000;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::string header = valid_header();
    for (unsigned edits = 1 + random() % 3; edits > 0; --edits) {
      const size_t at = random() % header.size(), removed = random() % 3;
      header.replace(at, removed, words[random() % std::size(words)]);
    }
    std::string file = safetensors_file(header, 29);
    if (trial % 10 == 0) file.resize(random() % file.size());
    if (trial % 10 == 1) file[random() % 8] = static_cast<char>(random());
    accepted += fuzz_safetensors(file);
  }
  EXPECT_GT(accepted, kTrials / 100);
  EXPECT_LT(accepted, kTrials / 2);
}

}  // namespace
}  // namespace assay
