// A forked process that sends messages, and may crash or hang instead.
#pragma once

#include <sys/types.h>

#include <chrono>

#include "suite/trial.hpp"

namespace moe_router::conformance {

class Child {
 public:
  struct Message {
    News news;
    std::string text;
  };

  explicit Child(const std::function<void(const Tell&)>& work);
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  // The next message. A crash, an exit or silence for `patience` comes as News::kWrong.
  Message next(std::chrono::seconds patience);
  [[nodiscard]] bool hung() const { return hung_; }

 private:
  bool receive(void* data, size_t size, std::chrono::seconds patience);
  int end();

  pid_t process_ = 0;
  int pipe_ = -1;
  bool hung_ = false;
};

}  // namespace moe_router::conformance
