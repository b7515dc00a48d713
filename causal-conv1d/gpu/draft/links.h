// Turns a tree's links into parents, inside the kernel that then reads them.
#pragma once

#include "../common/vendor.h"
#include "plan.h"

namespace causal_conv1d::gpu {

// The whole block calls it. Every block of a sequence writes the same values, so none waits for
// another.
CONV_DEVICE void fill_parents(const Drafts& drafts, const DraftSequence& sequence) {
  if (!drafts.first_child || sequence.status != Status::kLive) return;
#pragma unroll 1
  for (int token = threadIdx.x; token < sequence.length; token += kThreads)
    drafts.parents.set(sequence.batch, token, parent_by_links(drafts, sequence.batch, token));
  __syncthreads();
}

}  // namespace causal_conv1d::gpu
