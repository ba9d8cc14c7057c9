// Exceptions inside, a status and a message at the C boundary.
#pragma once

#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>

#include "moe_router/types.h"

namespace moe_router {

class Error : public std::runtime_error {
 public:
  Error(moer_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] moer_status status() const noexcept { return status_; }

 private:
  moer_status status_;
};

namespace kit {

inline moer_status report(moer_error* error, moer_status status, std::string_view text) noexcept {
  if (error == nullptr || error->message == nullptr || error->capacity == 0) return status;
  size_t size = std::min<size_t>(text.size(), error->capacity - 1);
  // A cut never leaves half of a UTF-8 sequence behind.
  while (size > 0 && size < text.size() && (text[size] & 0xC0) == 0x80) --size;
  std::memcpy(error->message, text.data(), size);
  error->message[size] = '\0';
  return status;
}

// Runs `body`, and turns whatever it throws into a status.
template <class Body>
[[gnu::always_inline]] inline moer_status guarded(moer_error* error, Body&& body) noexcept {
  try {
    body();
    return MOER_OK;
  } catch (const Error& failure) {
    return report(error, failure.status(), failure.what());
  } catch (const std::bad_alloc&) {
    return report(error, MOER_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& failure) {
    return report(error, MOER_INTERNAL, failure.what());
  } catch (...) {
    return report(error, MOER_INTERNAL, "an exception of unknown type");
  }
}

}  // namespace kit
}  // namespace moe_router
