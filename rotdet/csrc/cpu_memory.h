// Large arrays on huge pages. On small pages, page faults and TLB misses cost more than the computation.
#pragma once
#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace rotdet {

// For memory that has not been written to yet. madvise is only a hint, so its failure is ignored.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPageSize = 2 << 20;
  const uintptr_t first = (uintptr_t(memory) + kPageSize - 1) & -kPageSize;
  const uintptr_t last = (uintptr_t(memory) + bytes) & -kPageSize;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

template <class T>
struct HugePageAllocator {
  using value_type = T;

  HugePageAllocator() = default;
  template <class Other>
  HugePageAllocator(const HugePageAllocator<Other>&) {}

  T* allocate(size_t count) {
    T* memory = std::allocator<T>().allocate(count);
    prefer_huge_pages(memory, count * sizeof(T));
    return memory;
  }
  void deallocate(T* memory, size_t count) { std::allocator<T>().deallocate(memory, count); }
  // Trivial types stay uninitialized, so that the threads that fill them take the page faults.
  template <class Value>
  void construct(Value* address) {
    new (address) Value;
  }
  bool operator==(const HugePageAllocator&) const { return true; }
  bool operator!=(const HugePageAllocator&) const { return false; }
};

template <class T>
using Array = std::vector<T, HugePageAllocator<T>>;

}  // namespace rotdet
