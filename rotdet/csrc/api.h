// The C ABI that the CPU and the CUDA library both export.
//
// Arrays are contiguous. `fields` is 5 for boxes (cx, cy, w, h, angle) and 8 for quadrilaterals.
// `context` is the thread count on a CPU and the stream on CUDA. Each call returns 0, or an error
// code that rotdet_error describes.
#pragma once
#include <cstdint>

#define ROTDET_API extern "C" __attribute__((visibility("default")))

enum Dtype : int64_t { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBFloat16 = 3 };

// The shape of channels-last feature maps.
struct MapShape {
  int64_t batch, height, width, channels;
};

// AlignConv's taps for the cells first .. first + count of the flattened feature maps.
struct AlignTaps {
  MapShape shape;
  const double* anchors;  // [batch * height * width, 5]
  int64_t first, count, kernel;
  double stride;
};

// The bins of rotated RoIs. More than one orientation makes it RiRoIAlign.
struct RoiBins {
  MapShape shape;
  const double* rois;     // [count, 6]: image index, box
  const int64_t* levels;  // [count], or null; RoIs whose entry differs from `level` are neither read nor written
  int64_t level, count, rows, columns, sampling_ratio, aligned, orientations, reference;
  double scale;
};

// The tiles first .. first + count, row by row, of 4 x 4 cells each. The channels are a multiple of 8.
struct WinogradTiles {
  MapShape shape;
  int64_t first, count;
};

ROTDET_API const char* rotdet_error(int code);

// out [n, m], float32 or float64.
ROTDET_API int rotdet_iou_matrix(int64_t fields, const double* a, int64_t n, const double* b, int64_t m,
                                 void* out, int64_t dtype, intptr_t context);
// iou [n] and, unless null, the intersection's area [n].
ROTDET_API int rotdet_iou_aligned(int64_t fields, const double* a, const double* b, int64_t n, double* iou,
                                  double* overlap_area, intptr_t context);
// out [n, 5]: the derivative of IoU(a, b) with respect to box b.
ROTDET_API int rotdet_iou_gradient(const double* a, const double* b, int64_t n, double* out, intptr_t context);
// order [n] sorts the shapes by descending score; keep[k] is true if order[k] is kept. labels may be null.
ROTDET_API int rotdet_nms(int64_t fields, const double* shapes, const int64_t* labels, const int64_t* order,
                          int64_t n, double threshold, bool* keep, intptr_t context);
// Independent NMS in each group. boxes [groups, n, 5] are sorted by descending score; keep is [groups, n].
ROTDET_API int rotdet_nms_sorted(const double* boxes, int64_t groups, int64_t n, double threshold, bool* keep,
                                 intptr_t context);
// anchors [batch, n, 5], objects [batch, m, 5] -> matches [batch, n]: an object's index, -1 (background), -2 (ignored).
ROTDET_API int rotdet_assign(int64_t batch, const double* anchors, int64_t n, const double* objects, int64_t m,
                             double positive, double negative, double rescue, int64_t* matches, intptr_t context);

// Forward, `samples` is written from `features`. Backward, `samples` is added into `features`, which is then
// float32 for the 16-bit types. samples is [count, kernel^2, channels] or [count, rows, columns, channels].
ROTDET_API int rotdet_align_sample(const AlignTaps* taps, void* features, void* samples, int64_t dtype,
                                   int64_t backward, intptr_t context);
ROTDET_API int rotdet_roi_sample(const RoiBins* bins, void* features, void* samples, int64_t dtype, int64_t backward,
                                 intptr_t context);

// CPU only. tiles is [count, 36, channels]; with `gradient`, features is the gradient of a convolution's output.
ROTDET_API int rotdet_winograd_to_tiles(const WinogradTiles* job, float* features, float* tiles, int64_t gradient,
                                        intptr_t context);
// bias [channels] may be null.
ROTDET_API int rotdet_winograd_from_tiles(const WinogradTiles* job, float* features, float* tiles, const float* bias,
                                          int64_t relu, intptr_t context);
// CPU only: requests huge pages for memory that has not been written to yet.
ROTDET_API int rotdet_prefer_huge_pages(void* memory, int64_t bytes, intptr_t context);
// CPU only: float32 [batch, channels, height, width] -> channels last.
ROTDET_API int rotdet_to_channels_last(const MapShape* shape, const float* planes, float* pixels, intptr_t context);
