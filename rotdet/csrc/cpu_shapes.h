// Shapes in a search tree, and their IoUs with others, several pairs at a time.
#pragma once
#include <type_traits>

#include "cpu_index.h"
#include "cpu_threads.h"

namespace rotdet {

constexpr int kBatch = 64, kLanes = 4;

// values[k] = iou(first(k), second(k)) for k below count, which is from 1 to kBatch.
template <bool kSameFirst, class First, class Second>
ROTDET_INLINE void batch_iou(int count, First first, Second second, double* values) {
  if constexpr (std::is_same_v<std::decay_t<decltype(first(0))>, Box>) {
    // Structure-of-arrays layout, so that one instruction processes several pairs.
    struct {
      double x[kBatch], y[kBatch], w[kBatch], h[kBatch], cosine[kBatch], sine[kBatch];
      ROTDET_INLINE void set(int k, const Box& b) {
        x[k] = b.x, y[k] = b.y, w[k] = b.half_w, h[k] = b.half_h, cosine[k] = b.cosine, sine[k] = b.sine;
      }
      ROTDET_INLINE Box get(int k) const { return {x[k], y[k], w[k], h[k], cosine[k], sine[k]}; }
    } a, b;
    const int padded = (count + kLanes - 1) / kLanes * kLanes;
    const Box same = first(0);
    for (int k = 0; k < padded; ++k) {
      if (!kSameFirst) a.set(k, first(minimum(k, count - 1)));
      b.set(k, second(minimum(k, count - 1)));
    }
    for (int k = 0; k < padded; ++k) values[k] = iou(kSameFirst ? same : a.get(k), b.get(k));
  } else {
    for (int k = 0; k < count; ++k) values[k] = iou(first(k), second(k));
  }
}

// Shapes in a search tree.
template <class Shape>
class ShapeIndex {
 public:
  // row(i) points to the fields of shape i.
  template <class Row>
  ShapeIndex(int64_t count, int64_t threads, Row row) : shapes_(count), tree_(read(threads, row)) {}

  // A position is an index in the tree's leaf order.
  uint32_t index_at(uint32_t position) const { return tree_.items()[position]; }
  const Shape& shape_at(uint32_t position) const { return shapes_[index_at(position)]; }

  const BoundsTree& tree() const { return tree_; }

  // Calls report(position, iou) for each shape whose bounds intersect those of `shape`, if filter(position) is true.
  template <class Filter, class Report>
  void visit_overlaps(const Shape& shape, Filter filter, Report report) const {
    uint32_t positions[kBatch];
    int count = 0;
    auto flush = [&] {
      double values[kBatch];
      batch_iou<true>(
          count, [&](int) -> const Shape& { return shape; },
          [&](int k) -> const Shape& { return shape_at(positions[k]); }, values);
      for (int k = 0; k < count; ++k) report(positions[k], values[k]);
      count = 0;
    };
    tree_.search(shape.bounds(), [&](uint32_t position) {
      positions[count] = position;
      __builtin_prefetch(&shape_at(position));
      count += filter(position);
      if (count == kBatch) flush();
    });
    if (count) flush();
  }

  // Calls report(i, iou) for each shape i whose bounds intersect those of `shape`.
  template <class Report>
  void visit_overlaps(const Shape& shape, Report report) const {
    visit_overlaps(shape, [](uint32_t) { return true; },
                   [&](uint32_t position, double iou) { report(index_at(position), iou); });
  }

 private:
  template <class Row>
  Array<Bounds> read(int64_t threads, Row row) {
    Array<Bounds> bounds(shapes_.size());
    parallel_for(shapes_.size(), 2048, threads, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const double* prefetched = row(minimum(i + 16, end - 1));
        __builtin_prefetch(prefetched), __builtin_prefetch(prefetched + Shape::kFields - 1);
        bounds[i] = (shapes_[i] = Shape::read(row(i))).bounds();
      }
    });
    return bounds;
  }

  Array<Shape> shapes_;
  BoundsTree tree_;
};

}  // namespace rotdet
