// Memory allocation advice and layout conversion for feature maps.
#include "api.h"
#include "common.h"
#include "cpu_memory.h"
#include "cpu_threads.h"

using namespace rotdet;

int rotdet_prefer_huge_pages(void* memory, int64_t bytes, intptr_t) {
  prefer_huge_pages(memory, bytes);
  return 0;
}

// Copies through a small buffer, because planes of a power-of-two size all map to the same cache sets.
int rotdet_to_channels_last(const MapShape* shape, const float* planes, float* pixels, intptr_t threads) {
  constexpr int64_t kCells = 256, kChannels = 16;
  const int64_t cells = shape->height * shape->width, channels = shape->channels;
  const int64_t chunks = (cells + kCells - 1) / kCells;
  return catch_exceptions([&] {
    parallel_for(shape->batch * chunks, 8, threads, [&](int64_t begin, int64_t end) {
      float block[kChannels][kCells + 16] = {};
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        const int64_t image = chunk / chunks, first = chunk % chunks * kCells, count = minimum(kCells, cells - first);
        for (int64_t low = 0; low < channels; low += kChannels) {
          const int64_t width = minimum(kChannels, channels - low);
          for (int64_t c = 0; c < width; ++c)
            std::copy_n(planes + (image * channels + low + c) * cells + first, count, block[c]);
          float* out = pixels + (image * cells + first) * channels + low;
          if (width == kChannels) {
            for (int64_t cell = 0; cell < count; ++cell)
              for (int64_t c = 0; c < kChannels; ++c) out[cell * channels + c] = block[c][cell];
          } else {
            for (int64_t cell = 0; cell < count; ++cell)
              for (int64_t c = 0; c < width; ++c) out[cell * channels + c] = block[c][cell];
          }
        }
      }
    });
  });
}
