// Turns a tree's links into parents, inside the kernel that then reads them.
#pragma once

#include "../common/vendor.h"
#include "plan.h"

namespace causal_conv1d::gpu {

// The whole block calls it, for a live sequence. Every block of that sequence writes the same
// values, so none waits for another.
CONV_DEVICE void fill_parents(const DraftTree& tree, const DraftSequence& sequence) {
  if (!tree.has_links()) return;
#pragma unroll 1
  for (int token = threadIdx.x; token < sequence.length; token += kThreads)
    tree.store_parent(sequence.batch, token);
  __syncthreads();
}

}  // namespace causal_conv1d::gpu
