// The kernels' only interface to the CUDA runtime. The tests replace it with a serial implementation,
// which runs the kernels' own code on a machine with no GPU.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#define ROTDET_KERNEL [=] __device__

namespace rotdet {

using Half = __half;
using BFloat16 = __nv_bfloat16;

template <class Body>
__global__ void for_each_index(int64_t count, Body body) {
  const int64_t step = int64_t(gridDim.x) * blockDim.x;
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += step) body(i);
}

// Work queued on one stream. After the first error nothing more is launched.
class Queue {
 public:
  explicit Queue(intptr_t stream) : stream_(reinterpret_cast<cudaStream_t>(stream)) {}
  Queue(const Queue&) = delete;
  ~Queue() {
    for (void* block : allocations_) cudaFreeAsync(block, stream_);
  }

  // Returns zeroed device memory that is valid until the queued work finishes.
  template <class T>
  T* allocate(int64_t count) {
    void* block = nullptr;
    const size_t bytes = std::max<int64_t>(count, 1) * sizeof(T);
    if (!error_) error_ = cudaMallocAsync(&block, bytes, stream_);
    if (error_) return nullptr;
    allocations_.push_back(block);
    error_ = cudaMemsetAsync(block, 0, bytes, stream_);
    return static_cast<T*>(block);
  }

  template <class Body>
  void launch(int64_t count, Body body) {
    constexpr int kThreads = 256;
    if (error_ || count == 0) return;
    const int blocks = int(std::min<int64_t>((count + kThreads - 1) / kThreads, 1 << 20));
    for_each_index<<<blocks, kThreads, 0, stream_>>>(count, body);
    error_ = cudaGetLastError();
  }

  int error() const { return error_; }
  static const char* describe_error(int code) { return cudaGetErrorString(cudaError_t(code)); }

 private:
  cudaStream_t stream_;
  cudaError_t error_ = cudaSuccess;
  std::vector<void*> allocations_;
};

}  // namespace rotdet
