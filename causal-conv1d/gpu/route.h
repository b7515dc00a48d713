// Plans as text, for `causal_conv1d.routes`: what a call launched, and how to force another route.
#pragma once

#include <string>

#include "plan.h"

namespace causal_conv1d::gpu {

// A line for each launch: the kernel, its blocks, the dtype, and its other keys as name=value.
std::string describe(const Plan& plan);

// `settings` are name=value words: the main kernel, or what to change in the device or its tuning.
Plan make_forced_plan(const Call& call, Device device, const std::string& settings);

}  // namespace causal_conv1d::gpu
