// What a native backend supplies. A library links exactly one: `gpu/` or `cpu/`.
//
// Any size may be 0. Errors are thrown as std::runtime_error, before anything is written.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "problem.h"

namespace causal_conv1d {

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

// Fills `out`, and `final_states` (sequence, channel, history) where given. That one may be the
// same tensor as `conv.states.values`.
void forward(const Conv& conv, const View& out, const View& final_states, Context& context);

void backward(const Conv& conv, const Gradients& gradients, Context& context);

// Fills `out`, which must not be `x`, and moves each sequence's inputs into its slot of
// `conv.states`.
void update(const Conv& conv, const View& out, Context& context);

// Fills `final_states` with each sequence's last `conv.states.columns` inputs. Ignores the filter.
void last_inputs(const Conv& conv, const View& final_states, Context& context);

// The first two again with a fusion, whose parts take the place of `out` or `dout`. No size is 0.
// Where no kernel serves the call they write nothing and return false, and Python composes it.
bool fused_forward(const Conv& conv, const Fused& fused, const View& final_states,
                   Context& context);
bool fused_backward(const Conv& conv, const Fused& fused, const Gradients& gradients,
                    Context& context);

// These decline likewise, but the fusion may be none, and a single part may be `x` itself. They
// serve every call that has tokens, is not fused and is not in place.
bool try_update(const Conv& conv, const Fused& fused, Context& context);
bool try_draft(const Conv& conv, const Drafts& drafts, const Fused& fused, Context& context);

}  // namespace causal_conv1d
