// Arithmetic helpers for host and device.
#pragma once
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define ROTDET_INLINE __host__ __device__ __forceinline__
#define ROTDET_UNROLL
#else
#define ROTDET_INLINE inline __attribute__((always_inline))
#define ROTDET_UNROLL _Pragma("GCC unroll 4")
#endif

namespace rotdet {

constexpr double kPi = 3.14159265358979323846;

// Conditional expressions, unlike fmin and fmax, compile to single vector instructions.
template <class T>
ROTDET_INLINE T minimum(T a, T b) {
  return a < b ? a : b;
}

template <class T>
ROTDET_INLINE T maximum(T a, T b) {
  return a > b ? a : b;
}

// Returns `low` for NaN.
template <class T>
ROTDET_INLINE T clamp(T value, T low, T high) {
  return minimum(maximum(value, low), high);
}

// False for NaN, infinities and numbers whose bounds would overflow a float.
ROTDET_INLINE bool are_all_bounded(const double* values, int count) {
  bool is_bounded = true;
  for (int i = 0; i < count; ++i) is_bounded &= fabs(values[i]) < 1e30;
  return is_bounded;
}

}  // namespace rotdet
