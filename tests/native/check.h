// Assertions and threads for the native tests.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "core/error.h"

// Ends the process at once: other ranks' threads may be waiting for this one.
#define CHECK(condition, ...)                                                        \
  do {                                                                               \
    if (!(condition)) {                                                              \
      std::fprintf(stderr, "%s:%d: %s failed: %s\n", __FILE__, __LINE__, #condition, \
                   ::fastdp::text(__VA_ARGS__).c_str());                             \
      std::_Exit(1);                                                                 \
    }                                                                                \
  } while (false)

namespace fastdp::test {

// The message must hold all of `words`.
template <class Error, class Body>
void expect_error(const std::vector<std::string>& words, Body body) {
  std::string message = "no error";
  try {
    body();
  } catch (const Error& error) {
    message = error.what();
  }
  for (const std::string& word : words) {
    CHECK(message.find(word) != std::string::npos, "expected '", word, "' in: ", message);
  }
}

// Calls body(rank) on a thread per rank, so that a sanitizer sees all of them.
template <class Body>
void on_each_rank(int ranks, Body body) {
  std::vector<std::thread> threads;
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(body, rank);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace fastdp::test
