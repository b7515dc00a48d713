// What the interpreter throws when a kernel breaks a rule, or needs something that it lacks.
#pragma once

#include <sstream>
#include <stdexcept>

namespace amd {

struct Fault : std::runtime_error {
  template <typename... Parts>
  explicit Fault(const Parts&... parts)
      : runtime_error((std::ostringstream() << ... << parts).str()) {}
};

}  // namespace amd
