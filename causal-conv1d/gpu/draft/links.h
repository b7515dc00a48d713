// Turns a tree's links into parents, inside the kernel that then reads them. Every block of a
// sequence writes the same values, so none waits for another.
#pragma once

#include "../common/vendor.h"
#include "plan.h"

namespace causal_conv1d::gpu {

// The whole block calls it, for a live sequence.
CONV_DEVICE void fill_parents(const DraftTree& tree, const DraftSequence& sequence) {
  if (!tree.has_links()) return;
#pragma unroll 1
  for (int token = threadIdx.x; token < sequence.length; token += kThreads)
    tree.fill_parent(sequence.batch, token);
  __syncthreads();
}

// The same for up to kThreads tokens, through shared memory. In global memory, each step along a
// link or to a parent would be a round trip to L2.
class SharedTree {
 public:
  // Issues the loads of the links, which come only with whole batch entries of `length` tokens.
  CONV_DEVICE SharedTree(const DraftTree& tree, uint32_t batch, uint32_t length) : tree_(tree) {
    if (tree.has_links() && threadIdx.x < length) own_ = tree.load_links(batch, threadIdx.x);
  }

  // The whole block calls it, for a live sequence.
  CONV_DEVICE void fill_parents(const DraftSequence& sequence) const {
    if (!tree_.has_links()) return;
    __shared__ Links links[kThreads];
    const int token = threadIdx.x;
    links[token] = tree_.links(own_);
    __syncthreads();
    if (token < sequence.length) {
      parents()[token] = linked_parent(token, [&](int of) { return links[of]; });
      tree_.store_parent(sequence.batch, token, parents()[token]);
    }
    __syncthreads();
  }

  CONV_DEVICE int before(const DraftSequence& sequence, int position) const {
    if (position <= 0) return position - 1;
    return tree_.has_links() ? parents()[position] : tree_.before(sequence, position);
  }

 private:
  static CONV_DEVICE int* parents() {
    __shared__ int parents[kThreads];
    return parents;
  }

  const DraftTree& tree_;
  DraftTree::LoadedLinks own_ = {};
};

}  // namespace causal_conv1d::gpu
