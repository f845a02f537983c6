#include "assay/loading/safetensors.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "assay/loading/gather.h"

namespace assay {
namespace {

at::ScalarType torch_dtype(const std::string& name) {
  static const std::map<std::string, at::ScalarType> kDtypes{{"BOOL", at::kBool},
                                                             {"U8", at::kByte},
                                                             {"I8", at::kChar},
                                                             {"U16", at::kUInt16},
                                                             {"I16", at::kShort},
                                                             {"U32", at::kUInt32},
                                                             {"I32", at::kInt},
                                                             {"U64", at::kUInt64},
                                                             {"I64", at::kLong},
                                                             {"F4", at::kFloat4_e2m1fn_x2},
                                                             {"F8_E4M3", at::kFloat8_e4m3fn},
                                                             {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
                                                             {"F8_E5M2", at::kFloat8_e5m2},
                                                             {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
                                                             {"F8_E8M0", at::kFloat8_e8m0fnu},
                                                             {"F16", at::kHalf},
                                                             {"BF16", at::kBFloat16},
                                                             {"F32", at::kFloat},
                                                             {"F64", at::kDouble},
                                                             {"C64", at::kComplexFloat}};
  const auto found = kDtypes.find(name);
  return found == kDtypes.end() ? at::ScalarType::Undefined : found->second;
}

std::string read_text(const OpenFile& file, Range range) {
  std::string text(range.size(), '\0');
  Gather gather(file.descriptor(), text.data());
  gather.add(range);
  gather.finish();
  return text;
}

// Without the device's number, which a network file system may change when it mounts again.
std::array<int64_t, 4> version_of(const OpenFile& file) {
  struct stat status{};
  if (fstat(file.descriptor(), &status) != 0) {
    throw CheckpointError("cannot read it: " + std::generic_category().message(errno));
  }
  return {static_cast<int64_t>(status.st_ino), status.st_size, status.st_mtim.tv_sec,
          status.st_mtim.tv_nsec};
}

SafetensorsFile read_header(const std::filesystem::path& path, const OpenFile& opened) {
  const auto file = std::make_shared<const StoredFile>(path, opened);
  const int64_t size = lseek(opened.descriptor(), 0, SEEK_END);
  const auto length = static_cast<int64_t>(
      safetensors_header_length(read_text(opened, {0, std::min<int64_t>(size, 64)}), size));
  const int64_t data = 8 + length;
  SafetensorsHeader header = parse_safetensors_header(read_text(opened, {8, data}), size - data);

  SafetensorsFile result{.metadata = std::move(header.metadata)};
  for (auto& [name, entry] : header.tensors) {
    StoredTensor tensor{file, data + entry.begin, torch_dtype(entry.dtype), std::move(entry.shape)};
    if (tensor.dtype == at::kFloat4_e2m1fn_x2) {
      if (tensor.shape.back() % 2 == 0) {
        tensor.shape.back() /= 2;
      } else {
        tensor.dtype = at::ScalarType::Undefined;
      }
    }
    result.tensors.emplace_hint(result.tensors.end(), name, std::move(tensor));
  }
  return result;
}

}  // namespace

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
OpenFile::OpenFile(const std::filesystem::path& path)
    : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) {
    throw std::filesystem::filesystem_error("cannot open", path,
                                            std::error_code(errno, std::generic_category()));
  }
}

OpenFile::~OpenFile() { close(descriptor_); }

StoredFile::StoredFile(std::filesystem::path path, const OpenFile& opened)
    : path_(std::move(path)), version_(version_of(opened)) {}

std::unique_ptr<OpenFile> StoredFile::reopen() const {
  auto opened = std::make_unique<OpenFile>(path_);
  if (version_of(*opened) != version_) {
    throw CheckpointError("it was replaced, rewritten or truncated after its header was read");
  }
  return opened;
}

SafetensorsFile open_safetensors(const std::filesystem::path& path) {
  const OpenFile opened(path);
  try {
    if (!is_regular_file(path)) throw CheckpointError("it is not a regular file");
    return read_header(path, opened);
  } catch (const CheckpointError& error) {
    throw CheckpointError(path.string() + ": " + error.what());
  }
}

}  // namespace assay
