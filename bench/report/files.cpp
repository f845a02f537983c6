#include "bench/report/files.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>

#include "bench/report/exit.h"

namespace assay::bench {
namespace {

namespace fs = std::filesystem;

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

[[noreturn]] void fail(const char* verb, const fs::path& path, const std::string& cause) {
  throw InputError(fmt::format("cannot {} {}: {}", verb, path.string(), cause));
}

// A hidden file beside its destination, which vanishes unless it is committed.
class Draft {
 public:
  explicit Draft(const fs::path& path) : name_(path) {
    std::error_code error;
    target_ = fs::weakly_canonical(path, error);  // A link keeps pointing at the new file.
    if (error) fail("write", name_, error.message());
    if (!target_.has_filename() || (fs::exists(target_) && !fs::is_regular_file(target_))) {
      fail("write", name_, "it is not a regular file");
    }
    if (fs::exists(target_) && access(target_.c_str(), W_OK) != 0) fail_with_errno();
    draft_ = target_.parent_path() / fmt::format(".assay-{:08x}", std::random_device()());
    file_.reset(std::fopen(draft_.c_str(), "wbx"));
    if (!file_) fail_with_errno();
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { unlink(draft_.c_str()); }

  void commit(std::string_view text) {
    if (std::fwrite(text.data(), 1, text.size(), file_.get()) != text.size() ||
        std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0 ||
        std::rename(draft_.c_str(), target_.c_str()) != 0) {
      fail_with_errno();
    }
  }

 private:
  [[noreturn]] void fail_with_errno() const { fail("write", name_, std::strerror(errno)); }

  fs::path name_, target_, draft_;
  File file_;
};

}  // namespace

std::string read_file(const fs::path& path, std::size_t max_bytes) {
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) fail("read", path, std::strerror(errno));
  std::string text;
  char block[1 << 16];
  while (!std::feof(file.get())) {
    text.append(block, std::fread(block, 1, sizeof block, file.get()));
    if (std::ferror(file.get())) fail("read", path, std::strerror(errno));
    if (text.size() > max_bytes) {
      fail("read", path, fmt::format("it is larger than {} MiB", max_bytes >> 20));
    }
  }
  return text;
}

void write_atomically(const fs::path& path, std::string_view text) { Draft(path).commit(text); }

void write_and_print(const fs::path& path, std::string_view text, std::string_view table) {
  // The file comes first, because printing to a closed pipe ends the program.
  try {
    if (!path.empty()) write_atomically(path, text);
  } catch (const InputError&) {
    fmt::print("{}", table);
    std::fflush(stdout);
    throw;
  }
  fmt::print("{}", table);
}

void require_writable(const fs::path& path, const std::vector<std::string>& inputs) {
  for (const std::string& input : inputs) {
    if (std::error_code absent; fs::equivalent(input, path, absent)) {
      throw InputError(fmt::format("--out {} would replace the input {}", path.string(), input));
    }
  }
  const Draft draft(path);
}

TemporaryFolder::TemporaryFolder() {
  std::string name = fs::temp_directory_path() / "assay-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail("create", name, std::strerror(errno));
  path_ = fs::absolute(name);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace assay::bench
