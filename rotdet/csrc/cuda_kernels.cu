// CUDA loops. No kernel waits for the host or for another thread.
#include <cuda_launch.h>

#include "geometry.h"
#include "sampling.h"

namespace rotdet {

// Shapes with their bounds, prepared once, in the order of `order` if that is not null.
template <class Shape>
struct Prepared {
  Shape* shapes;
  Bounds* bounds;

  ROTDET_INLINE double overlap(int64_t i, const Prepared& other, int64_t j) const {
    return bounds[i].intersects(other.bounds[j]) ? iou(shapes[i], other.shapes[j]) : 0.0;
  }
};

template <class Shape>
Prepared<Shape> prepare(Queue& queue, const double* rows, int64_t count, const int64_t* order = nullptr) {
  const Prepared<Shape> out{queue.allocate<Shape>(count), queue.allocate<Bounds>(count)};
  queue.launch(count, ROTDET_KERNEL(int64_t i) {
    out.shapes[i] = Shape::read(rows + (order ? order[i] : i) * Shape::kFields);
    out.bounds[i] = out.shapes[i].bounds();
  });
  return out;
}

template <class Shape, class Out>
void iou_matrix(Queue& queue, const double* a, int64_t n, const double* b, int64_t m, Out* out) {
  const Prepared<Shape> rows = prepare<Shape>(queue, a, n), columns = prepare<Shape>(queue, b, m);
  queue.launch(n * m, ROTDET_KERNEL(int64_t k) { out[k] = Out(rows.overlap(k / m, columns, k % m)); });
}

template <class Shape>
void iou_aligned(Queue& queue, const double* a, const double* b, int64_t n, double* out, double* overlap_area) {
  queue.launch(n, ROTDET_KERNEL(int64_t i) { aligned_iou<Shape>(a, b, i, out, overlap_area); });
}

void iou_gradients(Queue& queue, const double* a, const double* b, int64_t n, double* out) {
  queue.launch(n, ROTDET_KERNEL(int64_t i) { iou_gradient(Box::read(a + 5 * i), Box::read(b + 5 * i), out + 5 * i); });
}

// Greedy NMS in each group of n shapes. Shapes are resolved a chunk at a time, so that memory is linear in n.
template <class Shape>
void nms(Queue& queue, const double* rows, const int64_t* labels, const int64_t* order, int64_t groups, int64_t n,
         double threshold, bool* keep) {
  constexpr int64_t kWords = 16, kChunk = 64 * kWords;
  const Prepared<Shape> sorted = prepare<Shape>(queue, rows, groups * n, order);
  uint64_t* masks = queue.allocate<uint64_t>(groups * kChunk * kWords);
  // Bit b of the result: does shape i suppress shape first + b? Shapes from `end` on belong to another group.
  const auto compute_suppression_mask = ROTDET_KERNEL(int64_t i, int64_t first, int64_t end)->uint64_t {
    uint64_t bits = 0;
    for (int64_t j = maximum(first, i + 1); j < minimum(first + 64, end); ++j)
      if ((!labels || labels[order[i]] == labels[order[j]]) && sorted.overlap(i, sorted, j) > threshold)
        bits |= uint64_t(1) << (j - first);
    return bits;
  };
  queue.launch(groups * n, ROTDET_KERNEL(int64_t i) { keep[i] = true; });
  for (int64_t start = 0; start < n; start += kChunk) {
    const int64_t count = minimum(kChunk, n - start), later_words = (n - start - count + 63) / 64;
    queue.launch(groups * count * kWords, ROTDET_KERNEL(int64_t k) {
      const int64_t group = k / kWords / count, first = group * n + start, i = first + k / kWords % count;
      masks[k] = keep[i] ? compute_suppression_mask(i, first + 64 * (k % kWords), (group + 1) * n) : 0;
    });
    queue.launch(groups, ROTDET_KERNEL(int64_t group) {
      uint64_t suppressed[kWords] = {};
      bool* chunk_keep = keep + group * n + start;
      for (int64_t i = 0; i < count; ++i) {
        if (suppressed[i / 64] >> (i % 64) & 1) {
          chunk_keep[i] = false;
        } else {  // the mask of a shape that an earlier chunk suppressed is 0
          for (int word = 0; word < kWords; ++word) suppressed[word] |= masks[(group * count + i) * kWords + word];
        }
      }
    });
    queue.launch(groups * count * later_words, ROTDET_KERNEL(int64_t k) {
      const int64_t group = k / count / later_words, i = group * n + start + k % count;
      if (!keep[i]) return;
      int64_t j = group * n + start + count + 64 * (k / count % later_words);
      for (uint64_t bits = compute_suppression_mask(i, j, (group + 1) * n); bits; bits >>= 1, ++j)
        if (bits & 1) keep[j] = false;
    });
  }
}

// The first pass finds each object's best IoU and the second assigns the anchors. One kernel does
// both, so that the IoUs that it compares for equality come from the same instructions.
void assign(Queue& queue, int64_t batch, const double* anchor_rows, int64_t n, const double* object_rows, int64_t m,
            MatchRule rule, int64_t* matches) {
  const Prepared<Box> anchors = prepare<Box>(queue, anchor_rows, batch * n);
  const Prepared<Box> objects = prepare<Box>(queue, object_rows, batch * m);
  int* object_best = queue.allocate<int>(batch * m);  // the bits of floats >= 0, which order as integers do
  for (int pass = 0; pass < 2; ++pass) {
    queue.launch(batch * n, ROTDET_KERNEL(int64_t i) {
      const int64_t first = i / n * m;
      float best_iou = 0;
      int64_t best_object = -1, rescuing_object = -1;
      for (int64_t j = 0; j < m; ++j) {
        const float overlap = float(objects.overlap(first + j, anchors, i));
        if (overlap == 0) continue;
        if (overlap > best_iou) best_iou = overlap, best_object = j;
        if (pass == 0) {
          atomicMax(object_best + first + j, __float_as_int(overlap));
        } else if (rule.rescues(overlap, __int_as_float(object_best[first + j]))) {
          rescuing_object = j;
        }
      }
      matches[i] = rescuing_object >= 0 ? rescuing_object : rule.match_by_threshold(best_iou, best_object);
    });
  }
}

// A thread processes every kLanes-th channel of one row: a warp's reads are coalesced, and the
// row's geometry is computed once for several channels.
constexpr int kLanes = 32, kPerThread = 8;

template <class Sampler, class Real, class Stored>
void gather(Queue& queue, typename Sampler::Job job, const Stored* features, Stored* samples) {
  const int64_t rows = Sampler::rows(job), channels = job.shape.channels;
  queue.launch(job.count * rows * kLanes, ROTDET_KERNEL(int64_t k) {
    const int64_t row = k / kLanes;
    if (Sampler::is_skipped(job, row / rows)) return;
    const Sampler sampler(job, row / rows);
    const OrientationShift<Real> shift = sampler.shift;
    for (int64_t first = k % kLanes; first < channels; first += kLanes * kPerThread) {
      Real total[kPerThread] = {};
      sampler.visit_taps(int(row % rows), [&](int64_t pixel, Real weight) {
        const Stored* from = features + pixel * channels;
        for (int i = 0; i < kPerThread; ++i) {
          const int64_t c = first + i * kLanes;
          if (c >= channels) break;
          total[i] += weight * shift.read(from, c);
        }
      });
      for (int i = 0; i < kPerThread; ++i)
        if (first + i * kLanes < channels) samples[row * channels + first + i * kLanes] = Stored(total[i]);
    }
  });
}

template <class Sampler, class Real, class Stored>
void scatter(Queue& queue, typename Sampler::Job job, Real* features, const Stored* samples) {
  const int64_t rows = Sampler::rows(job), channels = job.shape.channels;
  queue.launch(job.count * rows * kLanes, ROTDET_KERNEL(int64_t k) {
    const int64_t row = k / kLanes;
    if (Sampler::is_skipped(job, row / rows)) return;
    const Sampler sampler(job, row / rows);
    const OrientationShift<Real> shift = sampler.shift.transposed();
    const Stored* from = samples + row * channels;
    for (int64_t c = k % kLanes; c < channels; c += kLanes) {
      const Real value = shift.read(from, c);
      sampler.visit_taps(int(row % rows), [&](int64_t pixel, Real weight) {
        atomicAdd(features + pixel * channels + c, weight * value);
      });
    }
  });
}

template <template <class> class Sampler, class Real, class Stored, class Job>
int sample_as(const Job& job, void* features, void* samples, bool backward, intptr_t stream) {
  Queue queue(stream);
  if (backward) {
    scatter<Sampler<Real>, Real>(queue, job, static_cast<Real*>(features), static_cast<const Stored*>(samples));
  } else {
    gather<Sampler<Real>, Real>(queue, job, static_cast<const Stored*>(features), static_cast<Stored*>(samples));
  }
  return queue.error();
}

template <template <class> class Sampler, class Job>
int sample(const Job& job, void* features, void* samples, int64_t dtype, bool backward, intptr_t stream) {
  if (dtype == kFloat64) return sample_as<Sampler, double, double>(job, features, samples, backward, stream);
  if (dtype == kFloat16) return sample_as<Sampler, float, Half>(job, features, samples, backward, stream);
  if (dtype == kBFloat16) return sample_as<Sampler, float, BFloat16>(job, features, samples, backward, stream);
  return sample_as<Sampler, float, float>(job, features, samples, backward, stream);
}

}  // namespace rotdet

using namespace rotdet;

const char* rotdet_error(int code) { return Queue::describe_error(code); }

int rotdet_iou_matrix(int64_t fields, const double* a, int64_t n, const double* b, int64_t m, void* out,
                      int64_t dtype, intptr_t stream) {
  Queue queue(stream);
  dispatch_shape(fields, [&](auto shape) {
    using Shape = decltype(shape);
    dtype == kFloat64 ? iou_matrix<Shape>(queue, a, n, b, m, static_cast<double*>(out))
                      : iou_matrix<Shape>(queue, a, n, b, m, static_cast<float*>(out));
  });
  return queue.error();
}

int rotdet_iou_aligned(int64_t fields, const double* a, const double* b, int64_t n, double* iou, double* overlap_area,
                       intptr_t stream) {
  Queue queue(stream);
  dispatch_shape(fields, [&](auto shape) { iou_aligned<decltype(shape)>(queue, a, b, n, iou, overlap_area); });
  return queue.error();
}

int rotdet_iou_gradient(const double* a, const double* b, int64_t n, double* out, intptr_t stream) {
  Queue queue(stream);
  iou_gradients(queue, a, b, n, out);
  return queue.error();
}

int rotdet_nms(int64_t fields, const double* shapes, const int64_t* labels, const int64_t* order, int64_t n,
               double threshold, bool* keep, intptr_t stream) {
  Queue queue(stream);
  dispatch_shape(fields, [&](auto shape) {
    nms<decltype(shape)>(queue, shapes, labels, order, 1, n, threshold, keep);
  });
  return queue.error();
}

int rotdet_nms_sorted(const double* boxes, int64_t groups, int64_t n, double threshold, bool* keep, intptr_t stream) {
  Queue queue(stream);
  nms<Box>(queue, boxes, nullptr, nullptr, groups, n, threshold, keep);
  return queue.error();
}

int rotdet_assign(int64_t batch, const double* anchors, int64_t n, const double* objects, int64_t m, double positive,
                  double negative, double rescue, int64_t* matches, intptr_t stream) {
  Queue queue(stream);
  assign(queue, batch, anchors, n, objects, m, {float(positive), float(negative), float(rescue)}, matches);
  return queue.error();
}

int rotdet_align_sample(const AlignTaps* taps, void* features, void* samples, int64_t dtype, int64_t backward,
                        intptr_t stream) {
  return sample<AlignSampler>(*taps, features, samples, dtype, backward, stream);
}

int rotdet_roi_sample(const RoiBins* bins, void* features, void* samples, int64_t dtype, int64_t backward,
                      intptr_t stream) {
  return sample<RoiSampler>(*bins, features, samples, dtype, backward, stream);
}
