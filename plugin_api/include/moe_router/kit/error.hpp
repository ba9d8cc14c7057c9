// Exceptions inside, a status and a message at the C boundary.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <new>
#include <span>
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

// The other way round: calls a C function whose last parameter is a moer_error, and throws.
template <class Function, class... Arguments>
void call(Function function, Arguments... arguments) {
  std::array<char, 8192> message;  // room for every path that a search tried
  message.front() = message.back() = '\0';
  moer_error error{sizeof(moer_error), message.data(), message.size() - 1};
  const moer_status status = function(arguments..., &error);
  if (status != MOER_OK) throw Error(status, message.data());
}

inline std::string list_text(std::span<const int64_t> numbers) {
  std::string text;
  for (const int64_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "[" + text + "]";
}

}  // namespace kit
}  // namespace moe_router
