// Finds a tree's parents. Where they come as links, every block of a sequence works them out and
// writes the same values, so none waits for another.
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

// The parents of a tree of up to kThreads tokens, in shared memory. In global memory, each step
// along a link or to a parent would be a round trip to L2.
template <bool kMayBranch>
class SharedTree {
 public:
  CONV_DEVICE explicit SharedTree(const DraftTree& tree) : tree_(tree) {
    if constexpr (kMayBranch) {
      __shared__ Table table;
      table_ = opaque_shared(&table);
      is_tree_ = opaque<uint32_t>(!tree.is_chain());
    }
  }

  // Thread i's are those of token i. With links, every sequence has `length` tokens.
  CONV_DEVICE DraftTree::LinkIndices locate_links(uint32_t batch, uint32_t length) const {
    return tree_.locate_links(kMayBranch && threadIdx.x < length, batch, threadIdx.x);
  }

  // Call it before loading any tokens. NVIDIA's loads share a few scoreboards, so a later stall on
  // the links could also wait for the tokens.
  CONV_DEVICE void share(const DraftTree::LinkIndices& own) const {
    if constexpr (kMayBranch) table_->links[threadIdx.x] = own.links();
  }

  // The whole block calls it, for a live sequence.
  CONV_DEVICE void fill_parents(const DraftSequence& sequence) const {
    if (!is_tree_) return;
    const int token = threadIdx.x;
    if (tree_.has_links()) {
      __syncthreads();
      if (token < sequence.length) {
        const int parent = linked_parent(token, [&](int of) { return table_->links[of]; });
        table_->parents[token] = token > 0 ? parent : -1;
        tree_.store_parent(sequence.batch, token, parent);
      }
    } else if (token < sequence.length) {
      table_->parents[token] = tree_.before(sequence, token);
    }
    __syncthreads();
  }

  // After `fill_parents`.
  CONV_DEVICE bool has_wrong_parent(const DraftSequence& sequence) const {
    if (!CONV_RARELY(is_tree_ && !tree_.has_links())) return false;  // Engines give links.
    bool is_wrong = false;
#pragma unroll 1
    for (int token = 1; token < sequence.length; ++token)
      is_wrong |= table_->parents[token] == kWrongParent;
    return is_wrong;
  }

  CONV_DEVICE int before(int position) const {
    return is_tree_ && position >= 0 ? table_->parents[position] : position - 1;
  }

 private:
  struct Table {
    Links links[kThreads];
    int parents[kThreads];
  };

  const DraftTree& tree_;
  Table* table_ = nullptr;
  uint32_t is_tree_ = false;
};

}  // namespace causal_conv1d::gpu
