// The sampling locations of AlignConv and RoIAlign, for host and device.
//
// A sampler's output is rows of channels. `visit_taps(row, visit)` calls visit(pixel, weight) for each pixel
// that the row sums, so one gather loop and one scatter loop serve every operator.
#pragma once
#include "api.h"
#include "common.h"

namespace rotdet {

// Bilinear weights around (x, y); pixels outside the feature map are skipped.
template <class Real, class Visit>
ROTDET_INLINE void bilinear(const MapShape& shape, int64_t image, Real x, Real y, Real weight, Visit&& visit) {
  if (!(x > -1 && x < Real(shape.width) && y > -1 && y < Real(shape.height))) return;
  const Real left = floor(x), top = floor(y), fx = x - left, fy = y - top;
  for (int i = 0; i < 2; ++i) {
    for (int j = 0; j < 2; ++j) {
      const int64_t row = int64_t(top) + i, column = int64_t(left) + j;
      if (row < 0 || row >= shape.height || column < 0 || column >= shape.width) continue;
      visit((image * shape.height + row) * shape.width + column,
            weight * (i ? fy : 1 - fy) * (j ? fx : 1 - fx));
    }
  }
}

// RiRoIAlign's cyclic shift: orientation g interpolates orientations g + near and g + far of its field.
template <class Real>
struct OrientationShift {
  int orientations = 1, near = 0, far = 0;
  Real far_weight = 0;

  template <class Stored>
  ROTDET_INLINE Real read(const Stored* channels, int64_t channel) const {
    if (orientations == 1) return Real(channels[channel]);
    const int orientation = int(channel) % orientations;
    const Stored* field = channels + channel - orientation;
    return (1 - far_weight) * Real(field[(orientation + near) % orientations]) +
           far_weight * Real(field[(orientation + far) % orientations]);
  }

  ROTDET_INLINE OrientationShift transposed() const {
    return {orientations, (orientations - near) % orientations, (orientations - far) % orientations, far_weight};
  }
};

// A box in feature map coordinates.
template <class Real>
struct Frame {
  Real x, y, w, h, cosine, sine;

  static ROTDET_INLINE Frame read(const double* box, double scale) {
    const Real angle = Real(box[4]);
    return {Real(box[0] * scale), Real(box[1] * scale), Real(box[2] * scale),
            Real(box[3] * scale), Real(cos(angle)),     Real(sin(angle))};
  }

  // (u, v) runs from -0.5 to 0.5 along w and h.
  ROTDET_INLINE Real x_at(Real u, Real v) const { return x + u * w * cosine - v * h * sine; }
  ROTDET_INLINE Real y_at(Real u, Real v) const { return y + u * w * sine + v * h * cosine; }
};

// One cell of AlignConv: a row for each tap of the kernel.
template <class Real>
struct AlignSampler {
  using Job = AlignTaps;
  MapShape shape;
  Frame<Real> frame;
  OrientationShift<Real> shift;
  int64_t image;
  int kernel;

  static ROTDET_INLINE int64_t rows(const Job& job) { return job.kernel * job.kernel; }
  static ROTDET_INLINE bool is_skipped(const Job&, int64_t) { return false; }

  ROTDET_INLINE AlignSampler(const Job& job, int64_t item)
      : shape(job.shape),
        frame(Frame<Real>::read(job.anchors + 5 * (job.first + item), 1 / job.stride)),
        image((job.first + item) / (shape.height * shape.width)),
        kernel(int(job.kernel)) {}

  template <class Visit>
  ROTDET_INLINE void visit_taps(int row, Visit&& visit) const {
    const Real center = Real(kernel - 1) / 2;
    const Real u = (row % kernel - center) / kernel, v = (row / kernel - center) / kernel;
    bilinear(shape, image, frame.x_at(u, v), frame.y_at(u, v), Real(1), visit);
  }
};

// One RoI: a row for each bin.
template <class Real>
struct RoiSampler {
  using Job = RoiBins;
  // Bounds the cost of adaptive sampling for a very large RoI.
  static constexpr int kMaxSamples = 128;
  MapShape shape;
  Frame<Real> frame;
  OrientationShift<Real> shift;
  int64_t image = 0;
  int bin_rows, bin_columns, samples_y = 0, samples_x = 0;

  static ROTDET_INLINE int64_t rows(const Job& job) { return job.rows * job.columns; }
  static ROTDET_INLINE bool is_skipped(const Job& job, int64_t item) {
    return job.levels && job.levels[item] != job.level;
  }

  ROTDET_INLINE RoiSampler(const Job& job, int64_t item)
      : shape(job.shape),
        frame(Frame<Real>::read(job.rois + 6 * item + 1, job.scale)),
        bin_rows(int(job.rows)),
        bin_columns(int(job.columns)) {
    const double* roi = job.rois + 6 * item;
    if (!(are_all_bounded(roi, 6) && roi[0] >= 0 && roi[0] < double(shape.batch))) return;
    image = int64_t(roi[0]);
    if (job.aligned) {
      frame.x -= Real(0.5), frame.y -= Real(0.5);
    } else {
      frame.w = maximum(frame.w, Real(1)), frame.h = maximum(frame.h, Real(1));
    }
    samples_x = count_samples(job, frame.w / bin_columns);
    samples_y = count_samples(job, frame.h / bin_rows);
    if (job.orientations > 1) shift = compute_shift(roi[5], int(job.orientations), job.reference);
  }

  static ROTDET_INLINE int count_samples(const Job& job, Real bin_size) {
    if (job.sampling_ratio > 0) return int(job.sampling_ratio);
    return int(clamp(Real(ceil(bin_size)), Real(0), Real(kMaxSamples)));
  }

  // The reference interpolates toward the wrong neighbor; its trained weights depend on that.
  static ROTDET_INLINE OrientationShift<Real> compute_shift(double angle, int orientations, bool reference) {
    const double steps = angle * orientations / (2 * kPi), whole_steps = floor(steps);
    const int near = (orientations - int(fmod(whole_steps, double(orientations)))) % orientations;
    const int far = (near + (reference ? 1 : orientations - 1)) % orientations;
    return {orientations, near, far, Real(steps - whole_steps)};
  }

  template <class Visit>
  ROTDET_INLINE void visit_taps(int row, Visit&& visit) const {
    const Real width = Real(shape.width), height = Real(shape.height);
    for (int i = 0; i < samples_y; ++i) {
      const Real v = (row / bin_columns + (i + Real(0.5)) / samples_y) / bin_rows - Real(0.5);
      for (int j = 0; j < samples_x; ++j) {
        const Real u = (row % bin_columns + (j + Real(0.5)) / samples_x) / bin_columns - Real(0.5);
        const Real x = frame.x_at(u, v), y = frame.y_at(u, v);
        // Unlike AlignConv, a sample up to one cell outside repeats the border.
        if (!(x >= -1 && x <= width && y >= -1 && y <= height)) continue;
        bilinear(shape, image, clamp(x, Real(0), width - 1), clamp(y, Real(0), height - 1),
                 Real(1) / (Real(samples_y) * samples_x), visit);
      }
    }
  }
};

}  // namespace rotdet
