// Keys that look like routing, and that the family's router doesn't read.
#pragma once

#include "model/rule.hpp"

namespace moe_router::model {

// Throw Error for a key that names another scoring function, bias or method than `routing` has.
void refuse_another_rule(const Keys& keys, const Routing& routing);
void refuse_another_method(const Keys& keys, const Routing& routing);

// A note for each key that nothing has read so far, and that may ask for another routing.
std::vector<std::string> unread_keys(const Keys& keys, const Routing& routing);

// The same for the keys of another object, such as a wrapper, that disagree with `keys`.
std::vector<std::string> keys_passed_over(const Keys& other, const Keys& keys);

}  // namespace moe_router::model
