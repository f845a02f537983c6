#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

// Whole files in and out. Every failure is an InputError that names the file and the cause.
namespace assay::bench {

std::string read_file(const std::filesystem::path& path, std::size_t max_bytes);

// Readers see the old file or the whole new one, never a part.
void write_atomically(const std::filesystem::path& path, std::string_view text);

// Writes `text` to `path`, unless that is empty, and then prints `table`. It prints even if the
// write fails, as on a full disk, since the table is then all that is left of the work.
void write_and_print(const std::filesystem::path& path, std::string_view text,
                     std::string_view table);

// Fails now as write_atomically would fail later, or if it would replace one of `inputs`.
void require_writable(const std::filesystem::path& path,
                      const std::vector<std::string>& inputs = {});

// A new private folder, removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace assay::bench
