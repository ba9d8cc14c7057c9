#include "suite/child.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <system_error>

namespace moe_router::conformance {
namespace {

struct Header {
  News news;
  uint32_t size;
};

[[noreturn]] void serve(int pipe, const std::function<void(const Tell&)>& work) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(STDERR_FILENO, STDOUT_FILENO);  // what a backend prints stays out of the report
  work([out = fdopen(pipe, "w")](News news, const std::string& text) {
    const Header header{news, static_cast<uint32_t>(text.size())};
    std::fwrite(&header, sizeof(header), 1, out);
    std::fwrite(text.data(), 1, text.size(), out);
    std::fflush(stdout);
    if (std::fflush(out) != 0) _exit(1);
  });
  _exit(0);
}

}  // namespace

Child::Child(const std::function<void(const Tell&)>& work) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0)
    throw std::system_error(errno, std::generic_category(), "pipe");
  std::fflush(nullptr);
  process_ = fork();
  const int failure = errno;
  if (process_ == 0) {
    close(ends[0]);
    serve(ends[1], work);
  }
  close(ends[1]);
  pipe_ = ends[0];
  if (process_ > 0) return;
  close(pipe_);
  throw std::system_error(failure, std::generic_category(), "fork");
}

Child::~Child() {
  if (process_ > 0) end();
  close(pipe_);
}

Child::Message Child::next(std::chrono::seconds patience) {
  Header header{};
  if (receive(&header, sizeof(header), patience)) {
    std::string text(header.size, '\0');
    if (receive(text.data(), text.size(), patience)) return {header.news, text};
  }
  const int status = end();
  if (hung_) return {News::kWrong, fmt::format("hung: no answer in {} s", patience.count())};
  if (WIFSIGNALED(status)) {
    const char* hint =
        WTERMSIG(status) == SIGSEGV ? ", as a read or write outside a tensor would cause" : "";
    return {News::kWrong, fmt::format("crashed: {}{}", strsignal(WTERMSIG(status)), hint)};
  }
  return {News::kWrong, fmt::format("crashed: exited with status {}", WEXITSTATUS(status))};
}

bool Child::receive(void* data, size_t size, std::chrono::seconds patience) {
  const auto milliseconds = static_cast<int>(std::chrono::milliseconds(patience).count());
  for (char* rest = static_cast<char*>(data); size > 0;) {
    pollfd waiting{pipe_, POLLIN, 0};
    hung_ = TEMP_FAILURE_RETRY(poll(&waiting, 1, milliseconds)) == 0;
    const ssize_t got = hung_ ? 0 : TEMP_FAILURE_RETRY(read(pipe_, rest, size));
    if (got <= 0) return false;
    rest += got;
    size -= got;
  }
  return true;
}

// A process that is already on its way out keeps its own status.
int Child::end() {
  kill(process_, SIGKILL);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(process_, &status, 0));
  process_ = 0;
  return status;
}

}  // namespace moe_router::conformance
