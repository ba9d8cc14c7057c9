// `route MODEL_FOLDER INPUT --layer N`, on small folders made here.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <cstring>

#include "checkpoint/safetensors.hpp"
#include "moe_router/kit/floats.hpp"
#include "support/paths.hpp"
#include "support/process.hpp"

namespace moe_router::checkpoint {
namespace {

namespace fs = std::filesystem;

template <class Value>
Tensor tensor(moer_dtype dtype, const Shape& shape, const std::vector<Value>& values) {
  Tensor made = zeros(dtype, shape);
  REQUIRE(made.bytes.size() == values.size() * sizeof(Value));
  std::memcpy(made.bytes.data(), values.data(), made.bytes.size());
  return made;
}

Tensor floats(const Shape& shape, const std::vector<float>& values) {
  return tensor(MOER_F32, shape, values);
}

// Three experts and a width of two. The one row's logits are 1, 2 and 3.
Tensor gate() { return floats({3, 2}, {1, 0, 0, 1, 1, 1}); }
Tensors hidden() { return {{"hidden_states", floats({1, 2}, {1, 2})}}; }

class Folder {
 public:
  explicit Folder(std::string_view type, std::string_view keys = "") {
    dir_.write("model/config.json",
               fmt::format(R"({{"model_type": "{}", "hidden_size": 2, "num_hidden_layers": 12, {}
                           "num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 1}})",
                           type, keys));
  }

  [[nodiscard]] fs::path path(const std::string& name) const {
    return dir_.path() / "model" / name;
  }
  void save(const Tensors& tensors, const std::string& name = "model.safetensors") const {
    write_safetensors(path(name), tensors);
  }
  void write(const std::string& name, std::string_view text) { dir_.write("model/" + name, text); }
  void index(std::string_view entries) {
    write("model.safetensors.index.json",
          fmt::format(R"({{"metadata": {{"total_size": 1}}, "weight_map": {{{}}}}})", entries));
  }

  [[nodiscard]] test::Finished call(int layer, const std::vector<std::string>& more) const {
    std::vector<std::string> command{test::build_dir() / "bin/moe-router", "route", path("")};
    command.insert(command.end(), more.begin(), more.end());
    command.insert(command.end(), {"--layer", std::to_string(layer), "--output", path("../out")});
    return test::run(command);
  }
  [[nodiscard]] test::Finished bench(int layer) const {
    return test::run({test::build_dir() / "bin/moe-router", "bench", path(""), "--layer",
                      std::to_string(layer), "--tokens", "1,3", "--seconds", "0.01"});
  }
  [[nodiscard]] test::Finished route(int layer, const Tensors& inputs = hidden()) const {
    write_safetensors(path("../in"), inputs);
    return call(layer, {path("../in")});
  }
  template <class Value>
  [[nodiscard]] Value first(const test::Finished& done, const std::string& output) const {
    REQUIRE_MESSAGE(done.exit_code == 0, done.err);
    Value value{};
    std::memcpy(&value, SafetensorsFile(path("../out")).read(output).bytes.data(), sizeof(value));
    return value;
  }
  [[nodiscard]] int pick(int layer, const Tensors& inputs = hidden()) const {
    return first<int32_t>(route(layer, inputs), "ids");
  }
  [[nodiscard]] float weight(int layer) const { return first<float>(route(layer), "weights"); }
  void check_refused(int layer, std::string_view words, const Tensors& inputs = hidden()) const {
    const test::Finished done = route(layer, inputs);
    INFO(done.err);
    CHECK(done.exit_code == 1);
    CHECK(done.err.find(words) != std::string::npos);
  }

 private:
  test::TempDir dir_;
};

TEST_CASE("a layer's gate and bias come from the folder, and not another stack's") {
  const Folder folder("minimax_m2");
  const std::string block = "language_model.model.layers.1.block_sparse_moe.";
  folder.save({{block + "gate.weight", gate()},
               {block + "e_score_correction_bias", floats({3}, {0, 1, 0})},
               {"model.layers.11.block_sparse_moe.gate.weight", zeros(MOER_F32, {3, 2})},
               {"mtp.layers.1.mlp.gate.weight", zeros(MOER_F32, {3, 2})}});
  CHECK(folder.pick(1) == 1);
  CHECK(folder.pick(1, {{"logits", floats({1, 3}, {3, 2, 1})}}) == 1);
  CHECK(folder.first<int32_t>(folder.call(1, {"--random", "1", "--hidden", "2"}), "ids") == 1);
  folder.check_refused(11, "holds no correction_bias for layer 11");

  Tensors own = hidden();
  own["correction_bias"] = floats({3}, {1, 0, 0});
  CHECK(folder.pick(1, own) == 0);
  CHECK(folder.route(1, own).err.find("takes the place") != std::string::npos);
}

TEST_CASE("a gate's bias, an expert scale and a gate's multiplier are applied") {
  const Folder gpt("gpt_oss");
  gpt.save({{"model.layers.0.mlp.router.weight", gate()},
            {"model.layers.0.mlp.router.bias", floats({3}, {5, 0, 0})}});
  CHECK(gpt.pick(0) == 0);

  const Folder gemma("gemma4_text", R"("enable_moe_block": true, "top_k_experts": 1,)");
  gemma.save({{"model.layers.0.router.proj.weight", gate()},
              {"model.layers.0.router.scale", floats({2}, {1, 1})},
              {"model.layers.0.router.per_expert_scale", floats({3}, {1, 1, 4})}});
  CHECK(gemma.weight(0) == 4);

  const Folder muse("muse_spark_text", R"("output_multiplier": -1,)");
  const uint16_t one = kit::to_bf16(1);
  muse.save({{"layers.0.mlp.gate.weight",
              tensor<uint16_t>(MOER_BF16, {3, 2}, {one, one, one, 0, 0, one})},
             {"layers.0.mlp.gate.e_score_correction_bias", zeros(MOER_F32, {3})}});
  CHECK(muse.pick(0) == 1);
}

TEST_CASE("a gate in the input is scaled as the model's is, with or without a layer") {
  const Folder muse("muse_spark_text", R"("output_multiplier": 0.25,)");
  muse.save({{"layers.0.mlp.gate.weight", gate()}});
  Tensors inputs = hidden();
  inputs["correction_bias"] = zeros(MOER_F32, {3});
  const auto route = [&](const std::string& setting) {
    write_safetensors(muse.path("../in"), inputs);
    return test::run({test::build_dir() / "bin/moe-router", "route", muse.path(""),
                      muse.path("../in"), "--set", setting, "--emit", "logits", "--output",
                      muse.path("../out")});
  };
  CHECK(muse.first<float>(route("layer=0"), "logits") == 0.25F);
  inputs["gate_weight"] = floats({3, 2}, {8, 0, 0, 1, 1, 1});
  inputs["gate_bias"] = floats({3}, {4, 0, 0});
  for (const char* setting : {"layer=0", "layer=null"}) {
    const test::Finished done = route(setting);
    CHECK(muse.first<float>(done, "logits") == 3);
    CHECK(done.err.find("INPUT's gate is multiplied") != std::string::npos);
  }
}

TEST_CASE("two rows of biases are taken only from the family that stores them so") {
  const Tensors logits{{"logits", zeros(MOER_F32, {1, 3})}};
  const Tensor rows = floats({2, 3}, {0, 1, 0, 0, 0, 1});
  for (const std::string type : {"ernie4_5_vl_moe_text", "ernie4_5_moe", "deepseek_v3"}) {
    const Folder folder(type, R"("n_group": 1,)");
    folder.save({{"layers.3.mlp.moe_statics.e_score_correction_bias", rows},
                 {"layers.3.mlp.gate.e_score_correction_bias", rows}});
    if (type == "ernie4_5_vl_moe_text") {
      CHECK(folder.pick(3, logits) == 1);
    } else {
      folder.check_refused(3, "has shape [2, 3], and the config wants [3]", logits);
    }
  }
}

TEST_CASE("a draft layer's tensors come from the model's stack, or from the drafts' own") {
  const Tensor reversed = floats({3, 2}, {1, 1, 0, 1, 1, 0});
  const Folder glm("glm4_moe");
  glm.save({{"model.layers.12.mlp.gate.weight", reversed},
            {"model.layers.12.mlp.gate.e_score_correction_bias", zeros(MOER_F32, {3})}});
  CHECK(glm.pick(12) == 0);

  Folder qwen("qwen3_next");
  qwen.save(
      {{"model.layers.0.mlp.gate.weight", gate()}, {"mtp.layers.0.mlp.gate.weight", reversed}},
      "model-1.safetensors");
  qwen.index(R"("model.layers.0.mlp.gate.weight": "model-1.safetensors",
                "mtp.layers.0.mlp.gate.weight": "model-1.safetensors")");
  CHECK(qwen.pick(0) == 2);
  CHECK(qwen.pick(12) == 0);
}

TEST_CASE("a folder in Mistral's own form is read") {
  Folder folder("none");
  fs::remove(folder.path("config.json"));
  folder.write("params.json",
               R"({"dim": 2, "n_layers": 2, "moe": {"num_experts": 3, "num_experts_per_tok": 1}})");
  folder.save({{"layers.1.gate.weight", gate()}}, "consolidated.safetensors");
  CHECK(folder.pick(1) == 2);
}

TEST_CASE("LongCat's gate has a bias only if its config says so") {
  for (const bool has_bias : {false, true}) {
    const Folder folder("longcat_flash",
                        fmt::format(R"("zero_expert_num": 0, "router_bias": {},)", has_bias));
    folder.save({{"layers.0.mlp.router.classifier.weight", gate()},
                 {"layers.0.mlp.router.classifier.bias", floats({3}, {5, 0, 0})},
                 {"layers.0.mlp.router.e_score_correction_bias", zeros(MOER_F32, {3})}});
    CHECK(folder.pick(0) == (has_bias ? 0 : 2));
  }
}

TEST_CASE("bench times a hash layer's table, and refuses the layer without it") {
  const Folder folder("deepseek_v4", R"("num_hash_layers": 1,)");
  const test::Finished refused = folder.bench(0);
  CHECK(refused.exit_code == 1);
  CHECK(refused.err.find("is a hash layer") != std::string::npos);
  folder.save({{"layers.0.ffn.gate.tid2eid", tensor<int64_t>(MOER_I64, {2, 1}, {0, 1})},
               {"layers.1.ffn.gate.bias", zeros(MOER_F32, {3})}});
  for (const int layer : {0, 1}) {
    const test::Finished done = folder.bench(layer);
    REQUIRE_MESSAGE(done.exit_code == 0, done.err);
    CHECK((done.out.find("with a token table") != std::string::npos) == (layer == 0));
  }
}

TEST_CASE("only the shards that hold the layer's router are opened, through links too") {
  Folder folder("mixtral");
  folder.save({{"model.layers.1.block_sparse_moe.gate.weight", gate()}}, "../blob");
  fs::create_symlink("../blob", folder.path("model-2.safetensors"));
  folder.write("model-1.safetensors", "broken");
  folder.index(R"("model.layers.1.self_attn.q_proj.weight": "model-1.safetensors",
                  "model.layers.1.block_sparse_moe.gate.weight": "model-2.safetensors",
                  "model.layers.2.block_sparse_moe.gate.weight": "model-3.safetensors",
                  "model.layers.3.block_sparse_moe.gate.weight": "model-2.safetensors")");
  CHECK(folder.pick(1) == 2);
  folder.check_refused(2, "model-3.safetensors");
  folder.check_refused(3, "though the index says so");
}

TEST_CASE("shards without an index are searched, and a tensor that two hold is refused") {
  const Folder folder("mixtral");
  folder.check_refused(0, "holds neither");
  folder.save({{"model.layers.0.mlp.gate.weight", gate()}}, "model-1.safetensors");
  CHECK(folder.pick(0) == 2);
  folder.save({{"model.layers.0.mlp.gate.weight", gate()}}, "model-2.safetensors");
  folder.check_refused(0, "no index says which");
}

TEST_CASE("an index may name only files in its own folder") {
  Folder folder("mixtral");
  folder.save({{"layers.0.mlp.gate.weight", gate()}}, "../outside");
  for (const std::string& file : {std::string("../outside"), folder.path("../outside").string()}) {
    folder.index(fmt::format(R"("layers.0.mlp.gate.weight": "{}")", file));
    folder.check_refused(0, "in its own folder");
  }
  folder.index(R"("layers.0.mlp.gate.weight": {"file": "x"})");
  folder.check_refused(0, "gives no file name");
  folder.index("oops");
  folder.check_refused(0, "not valid JSON");
  folder.write("model.safetensors.index.json", std::string(100'000, '['));
  folder.check_refused(0, "nested");
  folder.write("model.safetensors.index.json", "{}");
  folder.check_refused(0, "no weight_map");
}

TEST_CASE("the weights are those that transformers_weights names") {
  const std::string name = "layers.0.mlp.gate.weight";
  const auto made = [&](const std::string& named) {
    auto folder =
        std::make_unique<Folder>("mixtral", fmt::format(R"("transformers_weights": "{}",)", named));
    folder->write("sub/tuned.safetensors.index.json",
                  fmt::format(R"({{"weight_map": {{"{}": "sub/tuned.safetensors"}}}})", name));
    folder->save({{name, zeros(MOER_F32, {3, 2})}});
    folder->save({{name, gate()}}, "sub/tuned.safetensors");
    return folder;
  };
  CHECK(made("sub/tuned.safetensors")->pick(0) == 2);
  CHECK(made("sub/tuned.safetensors.index.json")->pick(0) == 2);
  for (const std::string wrong : {"absent.safetensors", "../model/model.safetensors", "a.bin"}) {
    made(wrong)->check_refused(0, "transformers_weights is '" + wrong);
  }
}

TEST_CASE("no file of the model is overwritten, read or not") {
  Folder folder("mixtral");
  folder.save({{"layers.0.mlp.gate.weight", gate()}}, "../blob");
  fs::create_symlink("../blob", folder.path("first"));
  folder.write("second", "another layer");
  folder.index(R"("layers.0.mlp.gate.weight": "first", "layers.1.mlp.gate.weight": "second")");
  for (const char* file :
       {"config.json", "model.safetensors.index.json", "first", "../blob", "second"}) {
    const std::string before = test::read_file(folder.path(file));
    fs::create_symlink(folder.path(file), folder.path("../out"));
    const test::Finished done = folder.route(0);
    CHECK_MESSAGE(done.err.find("would overwrite") != std::string::npos, file);
    CHECK(test::read_file(folder.path(file)) == before);
    fs::remove(folder.path("../out"));
  }
}

TEST_CASE("a hash layer takes its table, and the same input serves the other layers") {
  const Folder folder("deepseek_v4", R"("num_hash_layers": 1,)");
  folder.save({{"layers.0.ffn.gate.weight", gate()},
               {"layers.0.ffn.gate.tid2eid", tensor<int64_t>(MOER_I64, {2, 1}, {0, 1})},
               {"layers.1.ffn.gate.weight", gate()},
               {"layers.1.ffn.gate.bias", zeros(MOER_F32, {3})}});
  Tensors inputs = hidden();
  folder.check_refused(0, "needs token_ids", inputs);
  inputs["token_ids"] = tensor<int32_t>(MOER_I32, {1}, {1});
  CHECK(folder.pick(0, inputs) == 1);
  CHECK(folder.pick(1, inputs) == 2);
  inputs["forced_ids"] = tensor<int32_t>(MOER_I32, {1, 1}, {0});
  CHECK(folder.pick(0, inputs) == 0);
}

TEST_CASE("a quantized gate is refused by name, unless the input brings logits") {
  Folder folder("qwen3_moe");
  folder.save({{"model.layers.0.mlp.gate.qweight", zeros(MOER_I32, {1, 3})},
               {"model.layers.1.mlp.gate.weight", gate()},
               {"model.layers.1.mlp.gate.weight_scale_inv", floats({1}, {2})}});
  folder.check_refused(0, "quantized: it comes with 'model.layers.0.mlp.gate.qweight'");
  folder.check_refused(1, "quantized");
  CHECK(folder.pick(0, {{"logits", floats({1, 3}, {0, 1, 0})}}) == 1);

  const std::string header =
      R"({"layers.2.mlp.gate.weight": {"dtype": "F8_E4M3", "shape": [3, 2], "data_offsets": [0, 6]}})";
  folder.write("model.safetensors",
               static_cast<char>(header.size()) + std::string(7, '\0') + header + "123456");
  folder.check_refused(2, "quantized: 'layers.2.mlp.gate.weight' has type 'F8_E4M3'");
}

TEST_CASE("a dense layer, a wrong shape and an ambiguous name are refused") {
  const Folder folder("qwen3_moe", R"("mlp_only_layers": [0],)");
  folder.save({{"model.layers.1.mlp.gate.weight", zeros(MOER_F32, {2, 3})},
               {"a.layers.2.mlp.gate.weight", gate()},
               {"b.layers.2.mlp.gate.weight", gate()}});
  folder.check_refused(0, "layer 0 is dense");
  folder.check_refused(1, "has shape [2, 3], and the config wants [3, 2]");
  folder.check_refused(2, "could be the gate_weight");
}

}  // namespace
}  // namespace moe_router::checkpoint
