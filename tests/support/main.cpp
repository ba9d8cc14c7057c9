// ctest runs each test case in a process of its own, and reads the outcome from the exit status.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <iostream>

#include "support/skip.hpp"

namespace {

bool skipped = false;

}  // namespace

void moe_router::test::skip(std::string_view what, std::string_view reason) {
  std::cout << "SKIPPED " << what << ": " << reason << std::endl;
  skipped = true;
}

int main(int argc, char** argv) {
  const int failed = doctest::Context(argc, argv).run();
  return failed == 0 && skipped ? MOER_SKIP_STATUS : failed;
}
