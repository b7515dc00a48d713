// What a native backend supplies. A library links exactly one: `gpu/` or `cpu/`.
//
// Any size may be 0, except in a fused call. Errors are thrown as std::runtime_error, before
// anything is written.
#pragma once

#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string>

#include "problem.h"

namespace causal_conv1d {

// Refuses a call's arguments. Python then checks them again, and says what is wrong.
inline void require(bool condition) {
  if (!condition) throw std::runtime_error("causal_conv1d: the native library refused a call");
}

// What the caller lends to a backend for one call.
class Context {
 public:
  int device = 0;
  void* stream = nullptr;

  // For `causal_conv1d.routes`, and otherwise empty. Only the GPU backend has routes.
  std::string forced_route;
  void (*record_route)(const std::string& launches) = nullptr;

  // Uninitialised memory on the device, aligned to 16 bytes, that lasts until the call's work ends.
  virtual void* scratch(size_t bytes) = 0;

  // Runs `body(begin, end)` over [0, count) on the host's threads, `grain` items or more at a time.
  virtual void parallel_for(int64_t count, int64_t grain,
                            const std::function<void(int64_t, int64_t)>& body) = 0;

 protected:
  ~Context() = default;
};

// In a backward, the parts of `outputs` hold their gradients. A call that is fused, or whose output
// is `x` itself, may have no kernel. These four then write nothing and return false.

// `final_states` (sequence, channel, column) is optional, and may be `conv.states.values`. With
// empty `outputs` the filter is ignored, and only the states are written.
bool forward(const Conv& conv, const Outputs& outputs, const View& final_states, Context& context);

bool backward(const Conv& conv, const Outputs& outputs, const Gradients& gradients,
              Context& context);

// An update or a prefill. It moves each sequence's inputs into its slot of `conv.states`.
bool update(const Conv& conv, const Outputs& outputs, Context& context);

bool draft(const Conv& conv, const Drafts& drafts, const Outputs& outputs, Context& context);

}  // namespace causal_conv1d
