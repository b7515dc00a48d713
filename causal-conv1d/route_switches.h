// The switches behind `causal_conv1d.routes`. They hold for every thread, since autograd runs a
// backward on one of its own.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <utility>

#include "backend.h"

namespace causal_conv1d {

class RouteSwitches {
 public:
  // Returns the settings that were in force.
  static std::string force(std::string settings) {
    const std::lock_guard lock(mutex_);
    is_forcing_ = !settings.empty();
    return std::exchange(forced_, std::move(settings));
  }

  // Each `true` begins a recording and each `false` ends one. Returns all that has been recorded
  // since the oldest that is open began.
  static std::string record(bool begins) {
    const std::lock_guard lock(mutex_);
    recordings_ += begins ? 1 : -1;
    return recordings_ > 0 ? recorded_ : std::exchange(recorded_, {});
  }

  // Takes no lock unless a switch is on.
  static void apply_to(Context& context) {
    if (recordings_ > 0) context.record_route = append;
    if (!is_forcing_) return;
    const std::lock_guard lock(mutex_);
    context.forced_route = forced_;
  }

 private:
  static void append(const std::string& launches) {
    const std::lock_guard lock(mutex_);
    if (recordings_ > 0) recorded_ += launches;
  }

  static inline std::mutex mutex_;
  static inline std::atomic<bool> is_forcing_ = false;
  static inline std::atomic<int> recordings_ = 0;
  static inline std::string forced_, recorded_;
};

}  // namespace causal_conv1d
