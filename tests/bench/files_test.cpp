#include "bench/report/files.h"

#include <gmock/gmock.h>

#include "bench/report/exit.h"
#include "bench/report/json.h"

namespace assay::bench {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Files : public testing::Test {
 protected:
  Json parse(const std::string& text) {
    write_atomically(file, text);
    return read_json(file);
  }
  auto entries() const { return std::distance(fs::directory_iterator(folder.path()), {}); }

  TemporaryFolder folder;
  fs::path file = folder.path() / "file.json";
};

TEST_F(Files, AWriteReplacesTheFileAndLeavesNoDraft) {
  write_atomically(file, "old");
  write_atomically(file, "new");
  EXPECT_EQ(read_file(file, 10), "new");
  EXPECT_EQ(entries(), 1);
}

TEST_F(Files, AWriteThroughALinkKeepsTheLink) {
  write_atomically(file, "old");
  fs::create_symlink(file, folder.path() / "link");
  write_atomically(folder.path() / "link", "new");
  EXPECT_EQ(read_file(file, 10), "new");
}

TEST_F(Files, AskingWhetherAPathIsWritableChangesNothing) {
  require_writable(file);
  EXPECT_EQ(entries(), 0);
  EXPECT_THAT([&] { require_writable(folder.path()); },
              ThrowsMessage<InputError>(HasSubstr("not a regular file")));
  EXPECT_THAT([&] { require_writable(file / "below"); },
              ThrowsMessage<InputError>(HasSubstr("No such file")));
}

TEST_F(Files, AnEndlessFileIsRefused) {
  EXPECT_THAT([] { read_file("/dev/zero", 1 << 20); },
              ThrowsMessage<InputError>(HasSubstr("larger than 1 MiB")));
}

TEST_F(Files, JsonMayHaveAByteOrderMarkAndWindowsLineEnds) {
  EXPECT_EQ(parse("\xef\xbb\xbf{\r\n \"a\": 1\r\n}\r\n"), Json({{"a", 1}}));
}

TEST_F(Files, AmbiguousOrBrokenJsonIsRefusedWithItsCause) {
  const std::pair<std::string, std::string> cases[] = {
      {R"({"a": 1, "a": 2})", "'a' appears twice"},
      {R"({"a": NaN})", "not valid JSON"},
      {R"({"a": [1, )", "unexpected end of input"},
      {std::string(100'000, '['), "deeper than 32"}};
  for (const auto& [text, cause] : cases) {
    EXPECT_THAT([&] { parse(text); }, ThrowsMessage<InputError>(HasSubstr(cause)));
  }
}

}  // namespace
}  // namespace assay::bench
