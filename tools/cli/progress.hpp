#pragma once

#include <unistd.h>

#include <cstdio>
#include <string>

namespace moe_router::cli {

// One line on a terminal that rewrites itself, and is gone when the object is.
class Progress {
 public:
  Progress() = default;
  ~Progress() { show(""); }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void show(const std::string& line) {
    if (on_terminal_ && line != shown_) std::fprintf(stderr, "\r%s\x1b[K", line.c_str());
    shown_ = line;
  }

 private:
  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  std::string shown_;
};

}  // namespace moe_router::cli
