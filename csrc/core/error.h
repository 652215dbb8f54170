// Errors. The bindings raise each as the class of the same name in fastdp/errors.py.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace fastdp {

struct InputError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct TrainingError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A transport cannot start. It must be thrown on every rank or on none.
struct UnavailableError : TrainingError {
  using TrainingError::TrainingError;
};

struct DeadlineError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

}  // namespace fastdp
