#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>

#include "assay/loading/read.h"
#include "tests/fuzz/safetensors_target.h"

namespace assay {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Read : public testing::Test {
 protected:
  ~Read() override {
    std::error_code ignored;
    fs::remove(path, ignored);
  }

  // One byte goes first, so the tensor's data is never aligned.
  StoredTensor store(const at::Tensor& tensor, const std::string& dtype,
                     const std::string& shape = "") {
    const std::string header =
        c10::str(R"({"pad":{"dtype":"U8","shape":[],"data_offsets":[0,1]},"t":{"dtype":")", dtype,
                 R"(","shape":)", shape.empty() ? c10::str(tensor.sizes()) : shape,
                 R"(,"data_offsets":[1,)", 1 + tensor.nbytes(), "]}}");
    std::ofstream(path) << safetensors_file(header + std::string(8 - header.size() % 8, ' '), 1)
                        << std::string_view(static_cast<char*>(tensor.data_ptr()), tensor.nbytes());
    return open_safetensors(path).tensors.at("t");
  }

  static int64_t bytes_read() {
    std::string name;
    int64_t bytes = 0;
    std::ifstream("/proc/self/io") >> name >> bytes;
    return bytes;
  }

  const fs::path path = fs::temp_directory_path() / c10::str("assay-", getpid(), ".safetensors");
};

TEST_F(Read, EveryTorchDtypeKeepsItsBits) {
  const std::pair<const char*, at::ScalarType> dtypes[] = {{"BOOL", at::kBool},
                                                           {"U8", at::kByte},
                                                           {"I8", at::kChar},
                                                           {"U16", at::kUInt16},
                                                           {"I16", at::kShort},
                                                           {"U32", at::kUInt32},
                                                           {"I32", at::kInt},
                                                           {"U64", at::kUInt64},
                                                           {"I64", at::kLong},
                                                           {"F16", at::kHalf},
                                                           {"BF16", at::kBFloat16},
                                                           {"F32", at::kFloat},
                                                           {"F64", at::kDouble},
                                                           {"C64", at::kComplexFloat},
                                                           {"F8_E4M3", at::kFloat8_e4m3fn},
                                                           {"F8_E5M2", at::kFloat8_e5m2},
                                                           {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
                                                           {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
                                                           {"F8_E8M0", at::kFloat8_e8m0fnu},
                                                           {"F4", at::kFloat4_e2m1fn_x2}};
  const at::Tensor bytes = at::arange(16, at::kByte);
  for (const auto& [name, dtype] : dtypes) {
    const at::Tensor read =
        read_tensor(store(bytes.view(dtype), name, dtype == at::kFloat4_e2m1fn_x2 ? "[32]" : ""));
    EXPECT_EQ(read.scalar_type(), dtype);
    EXPECT_TRUE(read.view(at::kByte).equal(bytes)) << name;
  }
  EXPECT_THAT([&] { read_tensor(store(bytes.narrow(0, 0, 3), "F6_E2M3", "[4]")); },
              ThrowsMessage<CheckpointError>(HasSubstr("Torch has no dtype")));
}

TEST_F(Read, ScalarsAndEmptyTensorsAreRead) {
  EXPECT_EQ(read_tensor(store(at::full({}, 7, at::kInt), "I32")).item<int>(), 7);
  EXPECT_EQ(read_tensor(store(at::zeros({3, 0}), "F32")).sizes(), at::IntArrayRef({3, 0}));
}

TEST_F(Read, ALargeShardOfAnyDimensionIsConvertedAsTorchWould) {
  at::manual_seed(0);
  const at::Tensor whole = at::randn({31, 2999, 101}).to(at::kBFloat16);
  const StoredTensor stored = store(whole, "BF16");
  for (int64_t dim = 0; dim < 3; ++dim) {
    for (const auto dtype : {at::kBFloat16, at::kFloat}) {
      const MeshAxis axis{3, 1, dim};
      const at::Tensor expected = whole.chunk(3, dim)[1].to(dtype);
      const ShardRead read{stored, Shard(stored.shape, {&axis, 1}),
                           at::zeros(expected.sizes(), dtype)};
      int64_t reported = 0;
      read_shards({&read, 1}, [&](int64_t done, int64_t) { reported = done; });
      EXPECT_TRUE(read.destination.equal(expected)) << dim;
      EXPECT_EQ(reported, expected.numel() * 2);
    }
  }
}

TEST_F(Read, PiecesOfAStridedShardLandInTheirPlaces) {
  const at::Tensor whole = at::arange(60, at::kLong).view({3, 20});
  const MeshAxis axis{2, 1, 1, 2};
  const Shard shard(whole.sizes().vec(), {&axis, 1});
  const at::Tensor local = at::zeros(shard.local_shape(), at::kLong);
  for (const Range piece : {Range{0, 7}, Range{7, 12}, Range{12, 20}}) {
    const ShardRead read{
        store(whole.slice(1, piece.begin, piece.end).contiguous(), "I64"), shard.narrow(1, piece),
        local.slice(1, shard.local_index(1, piece.begin), shard.local_index(1, piece.end))};
    read_shards({&read, 1});
  }
  EXPECT_TRUE(local.equal(at::cat({whole.slice(1, 5, 10), whole.slice(1, 15, 20)}, 1)));
}

TEST_F(Read, OnlyTheLocalShardIsRead) {
  const StoredTensor stored = store(at::ones({512, 4096}), "F32");
  for (int64_t dim = 0; dim < 2; ++dim) {
    const MeshAxis axis{4, 2, dim};
    const ShardRead read{stored, Shard(stored.shape, {&axis, 1}), at::empty({128 * 4096})};
    const int64_t before = bytes_read();
    read_shards({&read, 1});
    EXPECT_NEAR(bytes_read() - before, read.destination.nbytes(), 1000);
  }
}

TEST_F(Read, AFileThatShrinksIsNamedWhetherBeforeOrAfterOpening) {
  const StoredTensor stored = store(at::ones({3 << 20}), "F32");
  fs::resize_file(path, 9 << 20);
  const auto names_it =
      ThrowsMessage<CheckpointError>(AllOf(HasSubstr(path), HasSubstr("truncated")));
  EXPECT_THAT([&] { read_tensor(stored); }, names_it);
  EXPECT_THAT([&] { open_safetensors(path); }, names_it);
}

}  // namespace
}  // namespace assay
