// Runs a grid on the host: one block at a time, with a fiber for each thread.
//
// A thread runs until it must wait, and then the earliest one that can run does. So threads drift
// as far apart as the barriers allow, and a missing barrier shows in one order or the other.
// Built without sanitizers, which don't expect the stack to change.
#include <cuda_runtime.h>
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>

dim3 threadIdx, blockIdx, blockDim, gridDim;
int warpSize;
extern "C" char shared_begin[], shared_end[];

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;
constexpr uint64_t kPoison = ~uint64_t{0};  // NaN in every float type

// EMULATED_GPU is "wave size, compute units, order", where an order of -1 runs the last first.
struct Card {
  int wave_size = 32, compute_units = 2, order = 1;

  Card() {
    if (const char* text = std::getenv("EMULATED_GPU")) {
      std::sscanf(text, "%d,%d,%d", &wave_size, &compute_units, &order);
    }
  }
  int64_t nth(int64_t n, int64_t count) const { return order < 0 ? count - 1 - n : n; }
} const card;

enum class State { kRunnable, kAtBarrier, kAtShuffle, kFinished };

struct Thread {
  void* resume[5];
  std::unique_ptr<char[]> stack;
  dim3 index;
  State state;
  uint64_t value;
  int source_lane;
  int width;
};

Thread threads[kMaxThreads];
Thread* current;
void* scheduler[5];
const std::function<void()>* kernel;
bool vote, next_vote;  // of the last barrier, and of the one that threads are arriving at

void print_position() {
  const char* test = std::getenv("PYTEST_CURRENT_TEST");
  std::fprintf(stderr, "\nIn %s\nblock (%u, %u) of (%u, %u), thread (%u, %u) of (%u, %u)\n",
               test ? test : "no test", blockIdx.x, blockIdx.y, gridDim.x, gridDim.y, threadIdx.x,
               threadIdx.y, blockDim.x, blockDim.y);
}

[[noreturn]] void fail(const char* reason) {
  std::fprintf(stderr, "\nemulator: %s", reason);
  print_position();
  std::_Exit(1);
}

// swapcontext would make a system call for each switch.
[[gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noinline]] void switch_fiber(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait(State state) {
  current->state = state;
  switch_fiber(current->resume, scheduler);
}

void fiber_main() {
  while (true) {
    (*kernel)();
    wait(State::kFinished);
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
  threadIdx = thread.index;
  thread.stack ? switch_fiber(scheduler, thread.resume) : start_fiber(thread);
}

// Completes the shuffle of thread `id`, if its whole group has arrived or finished.
bool complete_shuffle(int id, int count) {
  const int width = threads[id].width, first = id / width * width;
  const int lanes = std::min(width, count - first);
  Thread* group = threads + first;
  uint64_t values[64];
  std::fill_n(values, width, kPoison);
  for (int lane = 0; lane < lanes; ++lane) {
    if (group[lane].state == State::kFinished) continue;
    if (group[lane].state != State::kAtShuffle || group[lane].width != width) return false;
    values[lane] = group[lane].value;
  }
  for (int lane = 0; lane < lanes; ++lane) {
    if (group[lane].state == State::kFinished) continue;
    group[lane].value = values[group[lane].source_lane];
    group[lane].state = State::kRunnable;
  }
  return true;
}

// Runs each thread to its next barrier or its end, one wave after another.
void run_to_barrier(int count) {
  const int waves = (count + warpSize - 1) / warpSize;
  for (int wave = 0; wave < waves; ++wave) {
    const int first = card.nth(wave, waves) * warpSize, lanes = std::min(warpSize, count - first);
    for (bool shuffled = true; shuffled;) {
      for (int lane = 0; lane < lanes; ++lane) {
        Thread& thread = threads[first + card.nth(lane, lanes)];
        if (thread.state == State::kRunnable) resume(thread);
      }
      shuffled = false;
      for (int id = first; id < first + lanes; ++id) {
        shuffled |= threads[id].state == State::kAtShuffle && complete_shuffle(id, count);
      }
    }
  }
}

// Returns whether the block met a barrier.
bool run_block(int count) {
  for (int id = 0; id < count; ++id) threads[id].state = State::kRunnable;
  for (bool met_barrier = false;; met_barrier = true) {
    run_to_barrier(count);
    vote = std::exchange(next_vote, false);
    bool waiting = false;
    for (int id = 0; id < count; ++id) {
      State& state = threads[id].state;
      if (state == State::kAtShuffle) fail("a shuffle waits for a lane that is at a barrier");
      if (state == State::kAtBarrier) state = State::kRunnable, waiting = true;
    }
    if (!waiting) return met_barrier;
  }
}

// A loop, since the sanitizer's memset would object to the guards between the arrays.
[[clang::no_builtin("memset")]] void poison_shared_memory() {
  for (char* byte = shared_begin; byte != shared_end; ++byte) *byte = static_cast<char>(kPoison);
}

uint64_t volume(dim3 size) { return uint64_t{size.x} * size.y * size.z; }

dim3 position(uint64_t index, dim3 size) {
  return dim3(index % size.x, index / size.x % size.y, index / size.x / size.y);
}

}  // namespace

cudaError_t launch(dim3 grid, dim3 block, const std::function<void()>& thread) {
  // The stricter of each pair of limits: ROCm counts a grid's threads in 32 bits.
  if (volume(grid) == 0 || volume(block) == 0 || volume(block) > kMaxThreads || grid.x >> 31 ||
      uint64_t{grid.x} * block.x >> 32 || grid.y > 65535 || grid.z > 65535) {
    return cudaErrorInvalidConfiguration;
  }
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  __sanitizer_set_death_callback(print_position);
  kernel = &thread, gridDim = grid, blockDim = block, warpSize = card.wave_size;
  for (uint64_t id = 0; id < volume(block); ++id) threads[id].index = position(id, block);

  bool used_shared_memory = true;
  for (uint64_t n = 0; n < volume(grid); ++n) {
    if (used_shared_memory) poison_shared_memory();
    blockIdx = position(card.nth(n, volume(grid)), grid);
    used_shared_memory = run_block(volume(block));
  }
  return cudaSuccess;
}

uint64_t exchange(uint64_t value, int lane, int width) {
  if (width > warpSize) fail("a shuffle is wider than the wave");
  current->value = value, current->source_lane = lane, current->width = width;
  wait(State::kAtShuffle);
  return current->value;
}

}  // namespace emulator

int __syncthreads_or(int predicate) {
  emulator::next_vote |= predicate != 0;
  emulator::wait(emulator::State::kAtBarrier);
  return emulator::vote;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaSuccess ? "no error" : "invalid configuration argument";
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const emulator::Card& card = emulator::card;
  // Plans differ by the speed of memory, so one thread order comes with fast and one with slow.
  const int bus_width = (card.order < 0 ? 16 : 160) * card.compute_units;
  *value = attribute == cudaDevAttrMultiProcessorCount    ? card.compute_units
           : attribute == cudaDevAttrGlobalMemoryBusWidth ? bus_width
                                                          : 1'000'000;
  return cudaSuccess;
}
