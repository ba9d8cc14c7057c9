// Giving up the GIL, and surviving the interpreter's exit meanwhile.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>

namespace moe_router::python {

// Runs code that may take the GIL back. If the interpreter is exiting, Python before 3.14 ends a
// daemon thread there by unwinding its stack, which aborts in nanobind or frees objects without
// the GIL. Such a thread sleeps here instead, as it does in later Pythons.
template <class Function>
decltype(auto) parking_at_exit(const Function& function) {
  struct Guard {
    bool returned = false;
    int exceptions = std::uncaught_exceptions();
    ~Guard() {
      while (!returned && std::uncaught_exceptions() == exceptions) pause();
    }
  } guard;
  if constexpr (std::is_void_v<decltype(function())>) {
    function();
    guard.returned = true;
  } else {
    auto result = function();
    guard.returned = true;
    return result;
  }
}

class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() {
    parking_at_exit([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

// torch aborts if a daemon thread is ended inside it, even while it only frees our outputs. So just
// before the interpreter ends such threads, pause_other_threads lets those that route reach their
// next enter_call, and holds them there.
void enter_call();
void pause_other_threads();

}  // namespace moe_router::python
