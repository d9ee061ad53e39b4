// CPU loops for IoU and assignment.
#include "api.h"
#include "cpu_shapes.h"

namespace rotdet {
namespace {

template <class Shape>
ShapeIndex<Shape> index_rows(const double* rows, int64_t count, int64_t threads) {
  return {count, threads, [=](int64_t i) { return rows + i * Shape::kFields; }};
}

template <class Shape, class Out>
void iou_matrix(const double* a, int64_t n, const double* b, int64_t m, Out* out, int64_t threads) {
  const auto index = index_rows<Shape>(b, m, threads);
  prefer_huge_pages(out, n * m * sizeof(Out));
  parallel_for(n, 1 + 65536 / (m + 64), threads, [&](int64_t begin, int64_t end) {
    std::fill(out + begin * m, out + end * m, Out(0));
    // Most rows intersect few shapes or none, so a batch collects pairs from many rows.
    Shape rows[kBatch];
    uint32_t positions[kBatch];
    Out* targets[kBatch];
    int count = 0;
    auto flush = [&] {
      double values[kBatch];
      batch_iou<false>(
          count, [&](int k) -> const Shape& { return rows[k]; },
          [&](int k) -> const Shape& { return index.shape_at(positions[k]); }, values);
      for (int k = 0; k < count; ++k) *targets[k] = Out(values[k]);
      count = 0;
    };
    for (int64_t i = begin; i < end; ++i) {
      const Shape shape = Shape::read(a + i * Shape::kFields);
      index.tree().search(shape.bounds(), [&](uint32_t position) {
        rows[count] = shape, positions[count] = position, targets[count] = out + i * m + index.index_at(position);
        if (++count == kBatch) flush();
      });
    }
    if (count) flush();
  });
}

void assign(const double* anchors, int64_t n, const double* objects, int64_t m, MatchRule rule, int64_t* matches,
            int64_t threads) {
  const auto index = index_rows<Box>(anchors, n, threads);
  Array<float> best_iou(n, 0);
  Array<int64_t> best_object(n, -1), rescuing_object(n, -1);
  Array<std::pair<uint32_t, float>> candidates;
  for (int64_t j = 0; j < m; ++j) {
    float object_best = 0;
    candidates.clear();
    index.visit_overlaps(Box::read(objects + 5 * j), [&](uint32_t i, double value) {
      const float overlap = float(value);
      if (overlap > best_iou[i]) best_iou[i] = overlap, best_object[i] = j;
      if (overlap >= object_best) candidates.emplace_back(i, object_best = overlap);
    });
    for (auto [i, overlap] : candidates)
      if (rule.rescues(overlap, object_best)) rescuing_object[i] = j;
  }
  for (int64_t i = 0; i < n; ++i)
    matches[i] = rescuing_object[i] >= 0 ? rescuing_object[i] : rule.match_by_threshold(best_iou[i], best_object[i]);
}

}  // namespace
}  // namespace rotdet

using namespace rotdet;

const char* rotdet_error(int) { return "out of memory"; }

// Called on the baseline library, to choose between it and the AVX2 one.
ROTDET_API int rotdet_has_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return 0;
#endif
}

int rotdet_iou_matrix(int64_t fields, const double* a, int64_t n, const double* b, int64_t m, void* out,
                      int64_t dtype, intptr_t threads) {
  return catch_exceptions([&] {
    dispatch_shape(fields, [&](auto shape) {
      using Shape = decltype(shape);
      dtype == kFloat64 ? iou_matrix<Shape>(a, n, b, m, static_cast<double*>(out), threads)
                        : iou_matrix<Shape>(a, n, b, m, static_cast<float*>(out), threads);
    });
  });
}

int rotdet_iou_aligned(int64_t fields, const double* a, const double* b, int64_t n, double* iou, double* overlap_area,
                       intptr_t threads) {
  return catch_exceptions([&] {
    dispatch_shape(fields, [&](auto shape) {
      parallel_for(n, 2048, threads, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) aligned_iou<decltype(shape)>(a, b, i, iou, overlap_area);
      });
    });
  });
}

int rotdet_iou_gradient(const double* a, const double* b, int64_t n, double* out, intptr_t threads) {
  return catch_exceptions([&] {
    parallel_for(n, 2048, threads, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) iou_gradient(Box::read(a + 5 * i), Box::read(b + 5 * i), out + 5 * i);
    });
  });
}

int rotdet_assign(int64_t batch, const double* anchors, int64_t n, const double* objects, int64_t m, double positive,
                  double negative, double rescue, int64_t* matches, intptr_t threads) {
  const MatchRule rule{float(positive), float(negative), float(rescue)};
  return catch_exceptions([&] {
    parallel_for(batch, 1, threads, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        assign(anchors + 5 * n * i, n, objects + 5 * m * i, m, rule, matches + n * i, batch == 1 ? threads : 1);
    });
  });
}
