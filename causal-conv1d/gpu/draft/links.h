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
template <bool kMayHaveLinks>
class SharedTree {
 public:
  // Issues the loads of the links, which come only with whole batch entries of `length` tokens.
  CONV_DEVICE SharedTree(const DraftTree& tree, uint32_t batch, uint32_t length) : tree_(tree) {
    if constexpr (kMayHaveLinks) {
      if (tree.has_links() && threadIdx.x < length) own_ = tree.load_links(batch, threadIdx.x);
      __shared__ Table table;
      table_ = opaque_shared(&table);
      has_links_ = opaque<uint32_t>(tree.has_links());
    }
  }

  // The whole block calls it, for a live sequence.
  CONV_DEVICE void fill_parents(const DraftSequence& sequence) const {
    if (!has_links_) return;
    const int token = threadIdx.x;
    table_->links[token] = tree_.links(own_);
    __syncthreads();
    if (token < sequence.length) {
      const int parent = linked_parent(token, [&](int of) { return table_->links[of]; });
      table_->parents[token] = token > 0 ? parent : -1;
      tree_.store_parent(sequence.batch, token, parent);
    }
    __syncthreads();
  }

  CONV_DEVICE int before(const DraftSequence& sequence, int position) const {
    if (!has_links_) return tree_.before(sequence, position);
    return position < 0 ? position - 1 : table_->parents[position];
  }

 private:
  struct Table {
    Links links[kThreads];
    int parents[kThreads];
  };

  const DraftTree& tree_;
  DraftTree::LoadedLinks own_ = {};
  Table* table_ = nullptr;
  uint32_t has_links_ = false;
};

}  // namespace causal_conv1d::gpu
