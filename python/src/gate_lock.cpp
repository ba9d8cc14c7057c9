#include "gate_lock.hpp"

#include <pthread.h>

#include <chrono>
#include <thread>

#include "gil.hpp"

namespace moe_router::python {
namespace {

struct State {
  int readers = 0;
  int waiting_readers = 0;
  bool writing = false;
};
State state;

// A forked child has none of the threads that held the lock.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { state = {}; });

template <class Condition>
void wait_while(const Condition& busy) {
  // Once the interpreter is exiting, the threads that hold the lock never run again.
  while (busy() && Py_IsInitialized() != 0) {
    const GilReleased unlocked;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

}  // namespace

ReadingGate::ReadingGate() {
  ++state.waiting_readers;
  wait_while([] { return state.writing; });
  --state.waiting_readers;
  ++state.readers;
}

ReadingGate::~ReadingGate() { --state.readers; }

WritingGate::WritingGate() {
  // The readers that the last writer held back go first, or a loop of refreshes would starve them.
  wait_while([] { return state.writing || state.waiting_readers > 0; });
  state.writing = true;
  wait_while([] { return state.readers > 0; });
}

WritingGate::~WritingGate() { state.writing = false; }

}  // namespace moe_router::python
