#include "checkpoint/safetensors.hpp"

#include <sys/stat.h>

#include "support/paths.hpp"
#include "support/refusal.hpp"

namespace moe_router::test {
namespace {

namespace fs = std::filesystem;
using namespace checkpoint;

std::string file_with(const std::string& header, size_t data_size, uint64_t claimed_size = 0) {
  const uint64_t size = claimed_size != 0 ? claimed_size : header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header +
         std::string(data_size, '\1');
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets,
                  const std::string& dtype = "F32") {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" +
         offsets + '}';
}

std::string file_of(const std::string& entries, size_t data_size) {
  return file_with('{' + entries + '}', data_size);
}

Tensors samples() {
  Tensors tensors{{"a mask", zeros(MOER_BOOL, {3})},  {"b\"\n", zeros(MOER_BF16, {1, 3})},
                  {"empty", zeros(MOER_F32, {0, 8})}, {"ids", zeros(MOER_I64, {2, 2})},
                  {"scalar", zeros(MOER_I32, {})},    {"half", zeros(MOER_F16, {1, 2, 3})}};
  unsigned char next = 0;
  for (auto& [name, tensor] : tensors) {
    for (std::byte& byte : tensor.bytes) byte = std::byte{++next};
  }
  return tensors;
}

TEST_CASE("what is written reads back, with each tensor aligned") {
  const TempDir folder;
  write_safetensors(folder.path() / "t", samples());
  const SafetensorsFile file(folder.path() / "t");
  CHECK(file.entries().size() == samples().size());
  for (const auto& [name, wanted] : samples()) {
    const Tensor found = file.read(name);
    CHECK(found.dtype == wanted.dtype);
    CHECK(found.shape == wanted.shape);
    CHECK(found.bytes == wanted.bytes);
  }
  CHECK(file.entries().at("ids").begin % 8 == 0);
  CHECK(file.entries().at("half").begin % 2 == 0);
  CHECK(read_file(folder.path() / "t")[0] % 8 == 0);
}

TEST_CASE("only the tensor that is asked for is read, whatever lies beside it") {
  constexpr uint64_t kHuge = uint64_t{1} << 38;
  const std::string huge = std::to_string(kHuge);
  const std::string after = std::to_string(kHuge + 8);
  TempDir folder;
  const fs::path path = folder.write(
      "t", file_of(R"("__metadata__":{"format":"pt"},)" +
                       entry("experts", '[' + huge + ']', "[0," + huge + ']', "F8_E4M3") + ',' +
                       entry("gate", "[2]", '[' + huge + ',' + after + ']'),
                   0));
  fs::resize_file(path, fs::file_size(path) + kHuge + 8);  // a hole, which takes no room
  const SafetensorsFile file(path);
  CHECK(file.read("gate").bytes.size() == 8);
  check_holds(refusal_of([&] { return file.read("experts"); }), "'experts' has type 'F8_E4M3'");
  check_holds(refusal_of([&] { return file.read("bias"); }), "holds no tensor 'bias'");
}

TEST_CASE("unknown fields and a long header are taken, as by the format's own reader") {
  const std::string fields = R"("a":{"note":"F16","dtype":"F32","more":{"shape":[[-1.5,null],{}]},)"
                             R"("shape":[1],"sum":7,"data_offsets":[0,4],"last":[true,"x"]},)";
  std::string header =
      "\r\n" + std::string(40, ' ') + '{' + fields + entry("b", "[2]", "[4,12]") + '}';
  header.resize(size_t{33} << 20, ' ');
  TempDir folder;
  const SafetensorsFile file(folder.write("t", file_with(header, 12)));
  CHECK(file.read("a").dtype == MOER_F32);
  CHECK(file.read("a").shape == Shape{1});
  CHECK(file.read("b").shape == Shape{2});
}

TEST_CASE("a broken file is refused with its name and the cause") {
  const std::string one = entry("a", "[1]", "[0,4]");
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "is empty"},
      {"logits: [1, 2, 3]", "is not a safetensors file"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"\x93NUMPY\1", "NumPy"},
      {file_with("{}", 0, 100), "truncated"},
      {file_with("{}", 0, ~uint64_t{0}), "the limit is 100 MB"},
      {file_with("{\"a\":", 0), "not valid JSON"},
      {file_of(one, 3), "truncated: tensor 'a' ends at byte 4 of 3"},
      {file_of(one, 5), "1 bytes follow"},
      {file_of(one + ',' + one, 4), "'a' is listed twice"},
      {file_of(one + ',' + entry("b", "[1]", "[2,6]"), 6), "overlap"},
      {file_of(entry("a", "[2]", "[0,4]"), 4), "not the size of F32 [2]"},
      {file_of(entry("a", "[4611686018427387905]", "[0,4]"), 4), "not the size"},
      {file_of(entry("a", "[-1]", "[0,4]"), 4), "has -1 in shape"},
      {file_of(entry("a", "[1.0]", "[0,4]"), 4), "has 1.0 in shape"},
      {file_of(entry("a", std::string(100'000, '['), "[0,4]"), 4), "has a list in shape"},
      {file_of(entry("a", "[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]", "[0,4]"), 4), "the limit is 16"},
      {file_of(entry("a", "[1]", "[4,0]"), 4), "wanted [begin, end]"},
      {file_of(R"("\u001b[2J":{"dtype":"F32"})", 0), "'\\x1b[2J' lacks"},
      {file_of(R"("__metadata__":{"a":{}})", 0), "__metadata__ holds an object"},
  };
  TempDir folder;
  for (const auto& row : cases) {
    const std::string message =
        refusal_of([&] { return SafetensorsFile(folder.write("in.safetensors", row.first)); });
    check_holds(message, "in.safetensors: ");
    check_holds(message, row.second);
  }
  REQUIRE(mkfifo((folder.path() / "pipe").c_str(), 0600) == 0);
  check_holds(refusal_of([&] { return SafetensorsFile(folder.path() / "pipe"); }), "wanted a file");
  check_holds(refusal_of([&] { return SafetensorsFile(folder.path() / "no"); }), "No such file");
}

TEST_CASE("writing keeps a link and the old file's permissions, and leaves nothing else behind") {
  TempDir folder;
  const fs::path real = folder.write("real", "old");
  fs::permissions(real, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(real, folder.path() / "link");
  write_safetensors(folder.path() / "link", samples());
  CHECK(fs::is_symlink(folder.path() / "link"));
  CHECK(SafetensorsFile(real).entries().size() == samples().size());
  CHECK(fs::status(real).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 2);
  check_holds(refusal_of([&] { write_safetensors(folder.path() / "no/t", {}); }),
              "no/t: cannot write it");
}

}  // namespace
}  // namespace moe_router::test
