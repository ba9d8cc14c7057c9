// Keeps calls on the CPU from reading a gate while Gate.refresh rewrites it.
//
// One lock serves the process, because a graph's call knows its weight only as a tensor. The GIL
// guards the lock's state, so reading costs two additions.
#pragma once

namespace moe_router::python {

class ReadingGate {
 public:
  ReadingGate();
  ReadingGate(const ReadingGate&) = delete;
  ReadingGate& operator=(const ReadingGate&) = delete;
  ~ReadingGate();
};

// Waits for the readers that have begun, and holds later ones back.
class WritingGate {
 public:
  WritingGate();
  WritingGate(const WritingGate&) = delete;
  WritingGate& operator=(const WritingGate&) = delete;
  ~WritingGate();
};

}  // namespace moe_router::python
