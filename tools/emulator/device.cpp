// Runs a grid on the host: one block at a time, with a fiber for each thread.
//
// A thread runs until it reaches a barrier or a shuffle, and then the next one does. So threads
// drift as far apart as the barriers allow, and a missing barrier shows in one order or the other.
// Built without sanitizers, which don't expect the stack to change.
#include <cuda_runtime.h>
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "card.h"

dim3 threadIdx, blockIdx;
extern "C" char shared_begin[], shared_end[];

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024, kShuffleLanes = 32;
constexpr size_t kStackBytes = 256 << 10;
constexpr char kPoison = ~0;  // NaN in every float type

struct PendingCopy {
  void* target;
  char value[16];
  int bytes, group;
};

struct Thread {
  void* resume[5];
  std::unique_ptr<char[]> stack;
  bool has_finished;
  bool waits_at_shuffle;
  int source_lane;
  float offered, received;
  std::deque<PendingCopy> copies;
  int committed_groups;
};

Thread threads[kMaxThreads];
Thread* current;
void* scheduler[5];
const std::function<void()>* kernel;
bool met_barrier;      // without one, a block leaves nothing in shared memory for another thread
bool vote, next_vote;  // of the last barrier, and of the one that threads are arriving at

void print_position() {
  const char* test = std::getenv("PYTEST_CURRENT_TEST");
  std::fprintf(stderr, "\nIn %s\nblock %u, thread %u\n", test ? test : "no test", blockIdx.x,
               threadIdx.x);
}

// swapcontext would make a system call for each switch.
[[gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noinline]] void switch_fiber(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void yield() { switch_fiber(current->resume, scheduler); }

void fiber_main() {
  while (true) {
    (*kernel)();
    current->has_finished = true;
    yield();
  }
}

[[gnu::noinline]] void start_fiber(Thread& thread) {
  static ucontext_t context;
  thread.stack.reset(new char[kStackBytes]);
  getcontext(&context);
  context.uc_stack = {thread.stack.get(), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void resume(Thread& thread) {
  current = &thread;
  threadIdx = static_cast<unsigned>(&thread - threads);
  thread.stack ? switch_fiber(scheduler, thread.resume) : start_fiber(thread);
}

// Exchanges the values of a group of lanes, if they wait at a shuffle.
bool complete_shuffle(Thread* lanes) {
  const int waiting =
      std::count_if(lanes, lanes + kShuffleLanes, std::mem_fn(&Thread::waits_at_shuffle));
  if (waiting == 0) return false;
  if (waiting < kShuffleLanes) {
    std::fputs("\nemulator: only some of a group's lanes came to a shuffle", stderr);
    print_position();
    std::_Exit(1);
  }
  for (Thread* lane = lanes; lane < lanes + kShuffleLanes; ++lane) {
    lane->received = lanes[lane->source_lane].offered;
    lane->waits_at_shuffle = false;
  }
  return true;
}

// Runs a group of lanes until each is at a barrier or has finished. Returns whether any is left.
bool run_lanes(Thread* lanes) {
  do {
    for (int n = 0; n < kShuffleLanes; ++n) {
      Thread& thread = lanes[card.nth(n, kShuffleLanes)];
      if (!thread.has_finished) resume(thread);
    }
  } while (complete_shuffle(lanes));
  return !std::all_of(lanes, lanes + kShuffleLanes, std::mem_fn(&Thread::has_finished));
}

void run_block(int count) {
  const int groups = count / kShuffleLanes;
  for (int id = 0; id < count; ++id) {
    threads[id].has_finished = false;
    threads[id].copies.clear();
    threads[id].committed_groups = 0;
  }
  for (bool is_running = true; is_running;) {
    is_running = false;
    for (int n = 0; n < groups; ++n)
      is_running |= run_lanes(threads + card.nth(n, groups) * kShuffleLanes);
    vote = std::exchange(next_vote, false);
    met_barrier |= is_running;
  }
}

// A loop, since the sanitizer's memset would object to the guards between the arrays.
[[clang::no_builtin("memset")]] void poison_shared_memory() {
  for (char* byte = shared_begin; byte != shared_end; ++byte) *byte = kPoison;
}

}  // namespace

cudaError_t launch(dim3 grid, dim3 block, const std::function<void()>& thread) {
  // The stricter of each pair of limits: ROCm counts a grid's threads in 32 bits.
  if (grid.x == 0 || block.x == 0 || block.x % kShuffleLanes || block.x > kMaxThreads ||
      grid.x >> 31 || uint64_t{grid.x} * block.x >> 32) {
    return cudaErrorInvalidConfiguration;
  }
  // Lets a test see the routes of the whole case table without running it again.
  if (std::getenv("EMULATOR_SKIPS_KERNELS")) return cudaSuccess;
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  __sanitizer_set_death_callback(print_position);
  kernel = &thread;
  met_barrier = true;
  for (unsigned n = 0; n < grid.x; ++n) {
    if (std::exchange(met_barrier, false)) poison_shared_memory();
    blockIdx = card.nth(n, grid.x);
    run_block(block.x);
  }
  return cudaSuccess;
}

void start_copy(void* shared, const void* value, int bytes) {
  PendingCopy copy = {shared, {}, bytes, current->committed_groups};
  std::memcpy(copy.value, value, bytes);
  current->copies.push_back(copy);
}

void AsyncCopy::commit_group() { ++current->committed_groups; }

void wait_for_copies(int pending_groups) {
  auto& copies = current->copies;
  while (!copies.empty() && copies.front().group < current->committed_groups - pending_groups) {
    std::memcpy(copies.front().target, copies.front().value, copies.front().bytes);
    copies.pop_front();
  }
}

}  // namespace emulator

int __syncthreads_or(int predicate) {
  emulator::next_vote |= predicate != 0;
  emulator::yield();
  return emulator::vote;
}

float __shfl_sync(unsigned, float value, int source, int width) {
  emulator::Thread& thread = *emulator::current;
  thread.offered = value;
  thread.source_lane = threadIdx.x % emulator::kShuffleLanes / width * width + source;
  thread.waits_at_shuffle = true;
  emulator::yield();
  return thread.received;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaSuccess ? "no error" : "invalid configuration argument";
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  using emulator::card;
  // Plans differ by the speed of memory, so one thread order comes with fast and one with slow.
  const int bus_width = (card.order < 0 ? 16 : 160) * card.sm_count;
  *value = attribute == cudaDevAttrMultiProcessorCount      ? card.sm_count
           : attribute == cudaDevAttrWarpSize               ? card.wave_size
           : attribute == cudaDevAttrComputeCapabilityMajor ? 9
           : attribute == cudaDevAttrComputeCapabilityMinor ? 0
           : attribute == cudaDevAttrGlobalMemoryBusWidth   ? bus_width
                                                            : 1'000'000;
  return cudaSuccess;
}
