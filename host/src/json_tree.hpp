// JSON that may be built while memory is running out.
#pragma once

#include <initializer_list>

#include "text/json.hpp"

namespace moe_router {

// nlohmann's destructor allocates a stack for a container's children, and ends the process if it
// can't. This empties the containers from the leaves up, so that none has any.
class JsonTree {
 public:
  explicit JsonTree(Json empty) : root(std::move(empty)) {}
  JsonTree(const JsonTree&) = delete;
  JsonTree& operator=(const JsonTree&) = delete;
  ~JsonTree() { dismantle(root); }  // NOLINT(bugprone-exception-escape): it only visits containers

  // An object that grows copies and destroys its members, so it gets all of its keys first.
  static Json object_of(std::initializer_list<const char*> keys) {
    Json object = Json::object();
    for (const char* key : keys) object[key] = nullptr;
    return object;
  }

  Json root;

 private:
  static void dismantle(Json& json) {
    if (!json.is_structured()) return;
    for (Json& child : json) dismantle(child);
    json.clear();
  }
};

}  // namespace moe_router
