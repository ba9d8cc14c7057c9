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

// One line of ASCII, so it is safe for a terminal. A byte that is not UTF-8 becomes U+FFFD.
std::string json_text(const Json& json);
// The same in UTF-8, since yaml-cpp can't read the surrogate pairs in JSON's escapes.
std::string json_for_yaml(const Json& json);

// For a message: the value, or its kind if it holds others.
std::string json_value_text(const nlohmann::json& value);

// The parser's message, without its exception id, and cut short where it echoes much input.
std::string json_complaint(const Json::exception& failure);

}  // namespace moe_router
