// The small cases in cases/, whose answers are the routing contract evaluated in float64.
// A tensor is nested lists (f32), {dtype, values}, or {dtype, shape, ramp: [start, step]} per row.
#include <cmath>
#include <nlohmann/json.hpp>

#include "moe_router/kit/floats.hpp"
#include "run_command.hpp"
#include "support/skip.hpp"

namespace moe_router::test {
namespace {

using checkpoint::Tensor;
using Json = nlohmann::json;

std::vector<double> numbers_in(const Json& rows) {
  std::vector<double> numbers;
  for (const Json& row : rows) {
    for (const Json& item : row) {  // a scalar iterates over itself
      numbers.push_back(item.is_string() ? std::stod(item.get<std::string>()) : item.get<double>());
    }
  }
  return numbers;
}

void append(Tensor& tensor, double value) {
  const auto push = [&](auto element) {
    const auto bytes = std::as_bytes(std::span(&element, 1));
    tensor.bytes.insert(tensor.bytes.end(), bytes.begin(), bytes.end());
  };
  switch (tensor.dtype) {
    case MOER_F32: return push(static_cast<float>(value));
    case MOER_BF16: return push(kit::to_bf16(static_cast<float>(value)));
    case MOER_F16: return push(kit::to_f16(static_cast<float>(value)));
    case MOER_I32: return push(static_cast<int32_t>(value));
    case MOER_I64: return push(static_cast<int64_t>(value));
    default: return push(value != 0);
  }
}

Tensor tensor_from(const Json& given) {
  const Json spec = given.is_array() ? Json{{"values", given}} : given;
  Tensor tensor;
  tensor.dtype = checkpoint::dtype_named(spec.value("dtype", "F32")).value_or(0);
  if (spec.contains("ramp")) {
    tensor.shape = spec["shape"].get<checkpoint::Shape>();
    const std::vector<double> ramp = numbers_in(spec["ramp"]);
    for (int64_t i = 0; i < tensor.shape[0] * tensor.shape[1]; ++i) {
      append(tensor, ramp[0] + ramp[1] * static_cast<double>(i % tensor.shape[1]));
    }
    return tensor;
  }
  const Json& rows = spec["values"];
  tensor.shape.push_back(static_cast<int64_t>(rows.size()));
  if (rows[0].is_array()) tensor.shape.push_back(static_cast<int64_t>(rows[0].size()));
  for (const double value : numbers_in(rows)) append(tensor, value);
  return tensor;
}

void check_output(const Tensor& found, const std::vector<double>& wanted) {
  REQUIRE(found.bytes.size() == wanted.size() * 4);
  if (found.dtype == MOER_I32) {
    CHECK(elements<int32_t>(found) == std::vector<int32_t>(wanted.begin(), wanted.end()));
    return;
  }
  const std::vector<float> values = elements<float>(found);
  for (size_t i = 0; i < wanted.size(); ++i) {
    CHECK(std::abs(values[i] - wanted[i]) <= std::max(1e-5 * std::abs(wanted[i]), 1e-12));
  }
}

void check_case(const Json& row, const Words& backend) {
  INFO(row["name"].get<std::string>());
  TempDir folder;
  checkpoint::Tensors inputs;
  for (const auto& input : row["input"].items()) inputs[input.key()] = tensor_from(input.value());
  checkpoint::write_safetensors(folder.path() / "in", inputs);
  const auto out = folder.path() / "out";
  Words words{"route", folder.write("router.yaml", "routing: " + row["routing"].dump()),
              folder.path() / "in", "--output", out};
  words.insert(words.end(), backend.begin(), backend.end());
  if (row.contains("refusal")) {
    check_fails(moe_router(words), 1, row["refusal"].get<std::string>());
    CHECK_FALSE(std::filesystem::exists(out));
    return;
  }
  for (const auto& output : row["expect"].items()) {
    if (output.key() != "ids" && output.key() != "weights")
      words.push_back("--emit=" + output.key());
  }
  answer(words);
  const checkpoint::SafetensorsFile file(out);
  CHECK(file.entries().size() == row["expect"].size());
  for (const auto& output : row["expect"].items()) {
    INFO(output.key());
    check_output(file.read(output.key()), numbers_in(output.value()));
  }
}

void check_cases(const char* name, const Words& backend = {}) {
  const Json cases = Json::parse(read_file(source_dir() / "tests/cli/cases" / name));
  REQUIRE_FALSE(cases.empty());
  for (const Json& row : cases) check_case(row, backend);
}

TEST_CASE("the command meets the contract at its edges") { check_cases("edges.json"); }
TEST_CASE("the command meets the contract's serving features") { check_cases("serving.json"); }
TEST_CASE("the command takes the tensors of the later rules by name") { check_cases("rules.json"); }

// The case files, `bench` and `conformance` on the backend that these options choose.
void check_backend(const std::string& name, const Words& backend) {
  check_cases("edges.json", backend);
  check_cases("serving.json", backend);
  check_cases("rules.json", backend);
  const auto json_answer = [&](Words words) {
    words.insert(words.end(), backend.begin(), backend.end());
    words.emplace_back("--json");
    return Json::parse(answer(words));
  };

  const Json points = json_answer({"bench", source_dir() / "configs/models/mixtral-8x7b.yaml",
                                   "--tokens", "1,9", "--stage", "8", "--seconds", "0.01"});
  REQUIRE(points.size() == 2);
  for (const Json& point : points) {
    CHECK(point["backend"].get<std::string>() == name);
    CHECK(point["microseconds"].get<double>() > 0);
    CHECK(point["stage_microseconds"].get<double>() > 0);
  }

  // A driver that compiles kernels on a busy machine can outlast the default timeout.
  const Json report = json_answer({"conformance", "--cases", "25", "--timeout", "300"});
  CHECK(report["ran"].get<int>() == 25);
  CHECK(report["bit_identical"].get<bool>());
}

TEST_CASE("the command works on the GPU kernel's stand-in") {
  for (const std::string width : {"16", "32"}) {
    INFO(width);
    check_backend("stand_in", {"--backend", build_dir() / "tests/gpu/libmoe_router_stand_in.so",
                               "--set", "backend_options.width=" + width});
  }
}

TEST_CASE("the command works on xpu") {
  if (!MOER_HAS_XPU) return skip("the command on xpu", "the xpu plugin was not built");
  check_backend("xpu", {"--device", "xpu", "--set", "backend_options.allow_cpu_device=true"});
}

}  // namespace
}  // namespace moe_router::test
