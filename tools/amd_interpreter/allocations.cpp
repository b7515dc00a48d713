#include "allocations.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <mutex>

extern "C" void* __libc_memalign(size_t alignment, size_t size);
extern "C" void __libc_free(void* pointer);

namespace amd {
namespace {

// Torch's alignment. Frees of other addresses need no look-up.
constexpr size_t kAlignment = 64;

// The map frees its own nodes while it is locked.
[[gnu::tls_model("initial-exec")]] thread_local bool is_inside = false;
std::mutex mutex;

using Sizes = std::map<uint64_t, uint64_t, std::greater<>>;  // by address
Sizes* sizes;  // never destroyed, since memory is freed until the process ends

template <typename Body>
void with_sizes(Body body) {
  if (is_inside) return;
  const std::lock_guard lock(mutex);
  is_inside = true;
  if (!sizes) sizes = new Sizes;
  body(*sizes);
  is_inside = false;
}

void remember(void* pointer, size_t size) {
  with_sizes([&](Sizes& sizes) { sizes[reinterpret_cast<uint64_t>(pointer)] = size; });
}

void forget(void* pointer) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  if (pointer && address % kAlignment == 0) with_sizes([&](Sizes& sizes) { sizes.erase(address); });
}

// A child of fork would otherwise inherit the lock of a thread that it doesn't have.
[[gnu::constructor]] void guard_forks() {
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
}

}  // namespace

Allocation allocation_before(uint64_t address) {
  Allocation allocation;
  with_sizes([&](Sizes& sizes) {
    if (const auto found = sizes.lower_bound(address); found != sizes.end())
      allocation = {found->first, found->second};
  });
  return allocation;
}

}  // namespace amd

extern "C" int posix_memalign(void** pointer, size_t alignment, size_t size) noexcept {
  *pointer = __libc_memalign(std::max(alignment, amd::kAlignment), size);
  if (!*pointer) return ENOMEM;
  amd::remember(*pointer, size);
  return 0;
}

extern "C" void free(void* pointer) noexcept {
  amd::forget(pointer);
  __libc_free(pointer);
}

extern "C" void* mmap64(void* hint, size_t size, int access, int flags, int file,
                        off64_t offset) noexcept {
  void* pointer = mmap(hint, size, access, flags, file, offset);
  if (pointer != MAP_FAILED) amd::remember(pointer, size);
  return pointer;
}

extern "C" int munmap(void* pointer, size_t size) noexcept {
  amd::forget(pointer);
  return syscall(SYS_munmap, pointer, size);
}
