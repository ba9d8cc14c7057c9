// `load`, on routes files made here.
#include <nlohmann/json.hpp>

#include "run_command.hpp"

namespace moe_router::test {
namespace {

using Json = nlohmann::json;

struct Ids {
  std::string dtype;
  checkpoint::Shape shape;
  std::vector<int64_t> values;
};

class Files {
 public:
  std::string save(const std::map<std::string, Ids>& tensors, const Json& more = Json::object()) {
    Json header{{"__metadata__", {{"format", "moe_router.routes"}, {"version", "2"}}}};
    header["__metadata__"].update(more);
    std::string data;
    for (const auto& [name, ids] : tensors) {
      const size_t begin = data.size();
      const int size = ids.dtype == "BOOL" ? 1 : std::stoi(ids.dtype.substr(1)) / 8;
      for (const int64_t& id : ids.values) data.append(reinterpret_cast<const char*>(&id), size);
      header[name] = {
          {"dtype", ids.dtype}, {"shape", ids.shape}, {"data_offsets", {begin, data.size()}}};
    }
    const uint64_t size = header.dump().size();
    return folder_.write(
        std::to_string(++count_),
        std::string(reinterpret_cast<const char*>(&size), 8) + header.dump() + data);
  }

 private:
  TempDir folder_;
  int count_ = 0;
};

Json with_experts(const Json& sizes) { return {{"num_experts", sizes.dump()}}; }

TEST_CASE("load adds up files and further visits, without padding or uncaptured tokens") {
  Files files;
  const Json sizes = with_experts({{"layers.2.gate", 6}, {"layers.10.gate", 4}});
  const std::string first =
      files.save({{"layers.2.gate", {"I32", {1, 4, 2}, {1, 0, 0, 0, -1, -1, 5, 4}}},
                  {"layers.2.gate#1", {"U8", {1, 1, 2}, {1, 3}}},
                  {"layers.10.gate", {"I64", {1, 4, 1}, {-1, -1, -1, 2}}},
                  {"attention_mask", {"BOOL", {1, 4}, {1, 1, 1, 0}}},
                  {"token_ids", {"I64", {1, 4}, {9000, 9, 9, 9}}}},
                 sizes);
  const std::string second = files.save({{"layers.2.gate", {"I16", {1, 1, 2}, {3, 1}}}}, sizes);
  CHECK(Json::parse(answer({"load", first, second, "--ranks", "2", "--hottest", "2", "--json"})) ==
        Json::parse(R"([
    {"router": "layers.2.gate", "layer": 2, "tokens": 3, "counts": [1, 3, 0, 2, 0, 0],
     "imbalance": 3.0, "hottest": [1, 3], "unused": [2, 4, 5],
     "rank_counts": [4, 2], "rank_imbalance": 1.3333334},
    {"router": "layers.10.gate", "layer": 10, "tokens": 0, "counts": [0, 0, 0, 0],
     "imbalance": null, "hottest": [], "unused": [0, 1, 2, 3],
     "rank_counts": [0, 0], "rank_imbalance": null}])"));
  const std::string table = answer({"load", first, second, "--ranks", "2"});
  for (const char* part : {"3.00", "1.33", "1:3.0 3:2.0 0:1.0", "3 of 6: 2 4 5"}) {
    check_holds(table, part);
  }
}

TEST_CASE("load counts past its first block, and expert 0 where k is 1") {
  Files files;
  Ids ids{"U16", {3, 3000, 1}, std::vector<int64_t>(9000)};
  ids.values.back() = 300;
  const Json load = Json::parse(
      answer({"load", files.save({{"gate", ids}}, with_experts({{"gate", 301}})), "--json"}));
  CHECK(load[0]["counts"][0] == 8999);
  CHECK(load[0]["counts"][300] == 1);
}

TEST_CASE("load reads the routes of release 0.1.0, and says what they don't state") {
  const std::string path = source_dir() / "tests/python/released/0.1.0/routes.safetensors";
  const Finished guessed = moe_router({"load", path});
  CHECK(guessed.exit_code == 0);
  check_holds(guessed.err, "don't mark padding");
  check_holds(guessed.err, "--experts sets it");
  const Finished told = moe_router({"load", path, "--experts", "100", "--json"});
  CHECK(Json::parse(told.out)[0]["counts"].size() == 100);
  CHECK(told.err.find("--experts") == std::string::npos);
}

TEST_CASE("load refuses what is not routes, and escapes a router's name") {
  Files files;
  const Ids good{"I32", {1, 1, 2}, {0, 7}};
  const Json eight = with_experts({{"a", 8}});
  const std::string path = files.save({{"a", good}}, eight);
  const std::vector<std::pair<Words, std::string>> calls{
      {{files.save({{"a", good}}, {{"format", "pt"}})}, "holds no recorded routes"},
      {{files.save({{"a", good}}, {{"version", "3"}})}, "version '3'"},
      {{files.save({})}, "no router"},
      {{files.save({{"a", good}}, {{"num_experts", "[8]"}})}, "num_experts is '[8]'"},
      {{files.save({{"a", good}}, with_experts({{"a", 7}}))},
       "[0, 7] for token 0, wanted ids from 0 to 6"},
      {{files.save({{"a", {"I8", {1, 2, 2}, {0, 1, 2, -1}}}})}, "[2, -1] for token 1"},
      {{files.save({{"a", {"U64", {1, 1, 2}, {-1, -1}}}})}, "18446744073709551615"},
      {{files.save({{"a", {"F32", {1, 1, 2}, {0, 0}}}})}, "wanted integers"},
      {{files.save({{"a", {"I8", {1, 2, 2}, {0, 1}}}})}, "does not have the size"},
      {{files.save({{"a", {"I8", {2}, {0, 1}}}})}, "has shape [2]"},
      {{path, files.save({{"a", good}}, with_experts({{"a", 9}}))}, "9 experts here, and 8 in"},
      {{path, "--experts", "16"}, "--experts is 16"},
      {{files.save({{"a", good}}), "--experts", "4"}, "--experts is 4"},
      {{path, "--ranks", "9"}, "fewer than --ranks 9"},
  };
  for (auto [words, message] : calls) {
    words.insert(words.begin(), "load");
    check_fails(moe_router(words), 1, message);
  }
  check_fails(moe_router({"load"}), 2, "ROUTES");
  check_holds(answer({"load", files.save({{"\x1b[2J\n", good}}), "--experts", "8"}), "\\x1b[2J\\n");
}

}  // namespace
}  // namespace moe_router::test
