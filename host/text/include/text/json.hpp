// The JSON that the host and the command write.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace moe_router {

// Keys keep their order. Reals are f32, so each is written with the digits that give its bits back.
using Json = nlohmann::basic_json<nlohmann::ordered_map, std::vector, std::string, bool, int64_t,
                                  uint64_t, float>;

// One line, such as {"a": 1, "b": [2, 3]}, that is as safe for a terminal as `printable`. A byte
// that is not UTF-8 becomes U+FFFD.
std::string json_text(const Json& json);

}  // namespace moe_router
