// The transforms of Winograd's F(4x4, 3x3) convolution, between channels-last features and tiles of 6 x 6 points.
#include <cstring>

#include "api.h"
#include "common.h"
#include "cpu_threads.h"

namespace rotdet {
namespace {

constexpr int kLanes = 8;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

// Lanes at an address that may be unaligned.
struct __attribute__((packed, may_alias)) Stored {
  Lanes lanes;
};

struct Input {
  static constexpr int kFrom = 6, kTo = 6;
  static constexpr float kMatrix[6][6] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
                                          {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
  static constexpr float at(int to, int from) { return kMatrix[to][from]; }
};

struct Output {
  static constexpr int kFrom = 6, kTo = 4;
  static constexpr float kMatrix[4][6] = {
      {1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};
  static constexpr float at(int to, int from) { return kMatrix[to][from]; }
};

struct OutputGradient {
  static constexpr int kFrom = 4, kTo = 6;
  static constexpr float at(int to, int from) { return Output::at(from, to); }
};

// Unrolled, so that the matrix's zeros cost nothing.
template <class Matrix, class Read, class Write>
ROTDET_INLINE void multiply(Read read, Write write) {
  Lanes values[Matrix::kFrom];
#pragma GCC unroll 6
  for (int from = 0; from < Matrix::kFrom; ++from) values[from] = read(from)->lanes;
#pragma GCC unroll 6
  for (int to = 0; to < Matrix::kTo; ++to) {
    Lanes total = {};
#pragma GCC unroll 6
    for (int from = 0; from < Matrix::kFrom; ++from)
      if (Matrix::at(to, from) != 0) total += Matrix::at(to, from) * values[from];
    write(to, total);
  }
}

// Multiplies along both axes of a square whose points are in row-major order.
template <class Matrix, class Read, class Write>
ROTDET_INLINE void transform(Read read, Write write) {
  constexpr int kFrom = Matrix::kFrom, kTo = Matrix::kTo;
  Stored half[kTo][kFrom];
  for (int column = 0; column < kFrom; ++column)
    multiply<Matrix>([&](int row) { return read(row * kFrom + column); },
                     [&](int row, const Lanes& value) { half[row][column].lanes = value; });
  for (int row = 0; row < kTo; ++row)
    multiply<Matrix>([&](int column) { return &half[row][column]; },
                     [&](int column, const Lanes& value) { write(row * kTo + column, value); });
}

// Calls body(pixels, points) for each tile, with its kSize x kSize pixels. Pixels outside the feature map point to
// a padding buffer, which reads as zeros or absorbs the writes.
template <int kSize, class Body>
void for_each_tile(const WinogradTiles& job, float* features, float* tiles, int64_t threads, Body body) {
  const int64_t height = job.shape.height, width = job.shape.width, channels = job.shape.channels;
  const int64_t tile_columns = (width + 3) / 4, tile_rows = (height + 3) / 4, margin = (kSize - 4) / 2;
  parallel_for(job.count, 1 + 2048 / channels, threads, [&](int64_t begin, int64_t end) {
    std::vector<float> padding(channels);
    for (int64_t tile = job.first + begin; tile < job.first + end; ++tile) {
      const int64_t image = tile / (tile_columns * tile_rows);
      const int64_t top = tile / tile_columns % tile_rows * 4, left = tile % tile_columns * 4;
      Stored* pixels[kSize * kSize];
      for (int point = 0; point < kSize * kSize; ++point) {
        const int64_t y = top + point / kSize - margin, x = left + point % kSize - margin;
        const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
        pixels[point] = reinterpret_cast<Stored*>(
            is_inside ? features + ((image * height + y) * width + x) * channels : padding.data());
      }
      body(pixels, reinterpret_cast<Stored*>(tiles + (tile - job.first) * 36 * channels));
    }
  });
}

template <class Matrix>
void to_tiles(const WinogradTiles& job, float* features, float* tiles, int64_t threads) {
  const int64_t blocks = job.shape.channels / kLanes;
  for_each_tile<Matrix::kFrom>(job, features, tiles, threads, [=](Stored** pixels, Stored* points) {
    for (int64_t block = 0; block < blocks; ++block)
      transform<Matrix>([&](int point) { return pixels[point] + block; },
                        [&](int point, const Lanes& value) { points[point * blocks + block].lanes = value; });
  });
}

}  // namespace
}  // namespace rotdet

using namespace rotdet;

int rotdet_winograd_to_tiles(const WinogradTiles* job, float* features, float* tiles, int64_t gradient,
                             intptr_t threads) {
  return catch_exceptions([&] {
    (gradient ? to_tiles<OutputGradient> : to_tiles<Input>)(*job, features, tiles, threads);
  });
}

int rotdet_winograd_from_tiles(const WinogradTiles* job, float* features, float* tiles, const float* bias, int64_t relu,
                               intptr_t threads) {
  const int64_t blocks = job->shape.channels / kLanes;
  const float lower_bound = relu ? 0 : -INFINITY;
  return catch_exceptions([&] {
    for_each_tile<4>(*job, features, tiles, threads, [=](Stored** pixels, Stored* points) {
      for (int64_t block = 0; block < blocks; ++block) {
        float shift[kLanes] = {};
        if (bias) std::memcpy(shift, bias + block * kLanes, sizeof shift);
        transform<Output>([&](int point) { return points + point * blocks + block; },
                          [&](int point, const Lanes& value) {
                            float* out = reinterpret_cast<float*>(pixels[point] + block);
                            // In this order, NaN stays NaN.
                            for (int c = 0; c < kLanes; ++c) out[c] = maximum(lower_bound, value[c] + shift[c]);
                          });
      }
    });
  });
}
