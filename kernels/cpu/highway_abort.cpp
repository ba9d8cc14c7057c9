// Without NDEBUG, Highway's headers call this function of libhwy, which no plugin links.
#include <hwy/base.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

void hwy::Abort(const char* file, int line, const char* format, ...) {
  std::fprintf(stderr, "%s:%d: ", file, line);
  va_list arguments;
  va_start(arguments, format);
  std::vfprintf(stderr, format, arguments);
  va_end(arguments);
  std::fputc('\n', stderr);
  std::abort();
}
