// Replaces rotdet/csrc/cuda_launch.h: each kernel runs on the host, its threads serially in reverse order.
#pragma once
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

#define ROTDET_KERNEL [=]

namespace rotdet {

using Half = float;  // CPU tensors never reach a kernel in 16 bits
using BFloat16 = float;

template <class T>
void atomicAdd(T* address, T value) { *address += value; }
inline void atomicMax(int* address, int value) { *address = value > *address ? value : *address; }

template <class To, class From>
To bit_cast(From value) {
  To out;
  std::memcpy(&out, &value, sizeof out);
  return out;
}
inline int __float_as_int(float value) { return bit_cast<int>(value); }
inline float __int_as_float(int value) { return bit_cast<float>(value); }

class Queue {
 public:
  explicit Queue(intptr_t) {}
  ~Queue() {
    for (void* block : allocations_) std::free(block);
  }

  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocations_.emplace_back(std::calloc(count, sizeof(T))));
  }

  template <class Body>
  void launch(int64_t count, Body body) {
    while (count--) body(count);
  }

  int error() const { return 0; }
  static const char* describe_error(int) { return ""; }

 private:
  std::vector<void*> allocations_;
};

}  // namespace rotdet
