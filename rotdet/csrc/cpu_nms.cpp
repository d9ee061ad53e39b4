// Greedy NMS on the CPU.
//
// A shape is kept unless it overlaps a kept one of higher score, so the result does not depend on evaluation order.
// A large scene is partitioned into vertical strips with one R-tree each. One thread builds and processes a strip, by
// descending score and within its own cache. It resolves a higher-scoring neighbor in another strip on demand.
#include <optional>

#include "api.h"
#include "cpu_shapes.h"

namespace rotdet {
namespace {

// NMS within one class, whose shapes are row(0 .. count), sorted by descending score.
template <class Shape>
class Suppression {
 public:
  template <class Row>
  Suppression(int64_t count, Row row, double threshold, int64_t threads)
      : threshold_(threshold), threads_(threads), strips_(count_strips(count, threads)) {
    partition(count, row);
    for_each_strip([&](Strip& strip) {
      const int64_t size = strip.ranks.size();
      strip.index.emplace(size, 1, [&](int64_t i) { return strip.rows[i]; });
      strip.states = Array<std::atomic<State>>(size);
      for (auto& state : strip.states) state.store(kUndecided, std::memory_order_relaxed);
    });
  }

  // Calls keep(rank) for each shape that is not suppressed.
  template <class Keep>
  void run(Keep keep) {
    for_each_strip([&](Strip& strip) {
      Array<uint32_t> by_score(strip.ranks.size());
      for (uint32_t position = 0; position < by_score.size(); ++position)
        by_score[strip.index->index_at(position)] = position;
      std::vector<Member> stack, overlapping;
      for (uint32_t position : by_score) {
        const Member member{&strip, position};
        if (member.state() == kUndecided) stack.push_back(member);
        while (!stack.empty()) resolve_top(stack, overlapping);
        if (member.state() == kKept) keep(member.rank());
      }
    });
  }

 private:
  enum State : uint8_t { kUndecided, kKept, kSuppressed };

  struct Strip {
    Array<uint32_t> ranks;  // ascending
    Array<const double*> rows;
    std::optional<ShapeIndex<Shape>> index;
    Array<std::atomic<State>> states;  // by position in the tree
  };

  struct Member {
    Strip* strip;
    uint32_t position;

    uint32_t rank() const { return strip->ranks[strip->index->index_at(position)]; }
    State state() const { return strip->states[position].load(std::memory_order_relaxed); }
    void set_state(State state) const { strip->states[position].store(state, std::memory_order_relaxed); }
  };

  static int64_t count_strips(int64_t count, int64_t threads) {
    const int64_t target_count = (count / (threads << 15) + 1) * threads;
    return clamp<int64_t>(minimum(target_count, count / 4096), 1, 64);
  }

  // The strip boundaries are sample quantiles. They affect only the speed, not the result.
  template <class Row>
  void partition(int64_t count, Row row) {
    constexpr int64_t kSamples = 128;
    const int64_t strips = strips_.size();
    auto x = [&](int64_t i) { return float(clamp(row(i)[0], -1e30, 1e30)); };
    Array<uint8_t> strip_indices(count, 0);
    if (strips > 1) {
      std::vector<float> sample(strips * kSamples), edges;
      for (size_t k = 0; k < sample.size(); ++k) sample[k] = x(k * count / sample.size());
      std::sort(sample.begin(), sample.end());
      for (int64_t k = 1; k < strips; ++k) edges.push_back(sample[k * kSamples]);
      parallel_for(count, 8192, threads_, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          __builtin_prefetch(row(minimum(i + 32, end - 1)));
          const float center_x = x(i);
          int strip_index = 0;
          for (float edge : edges) strip_index += center_x > edge;
          strip_indices[i] = uint8_t(strip_index);
        }
      });
    }
    const int64_t capacity = count / strips * 3 / 2;
    for (Strip& strip : strips_) strip.ranks.reserve(capacity), strip.rows.reserve(capacity);
    for (int64_t i = 0; i < count; ++i) {
      Strip& strip = strips_[strip_indices[i]];
      strip.ranks.push_back(uint32_t(i)), strip.rows.push_back(row(i));
    }
  }

  template <class Body>
  void for_each_strip(Body body) {
    const int64_t strips = strips_.size();
    parallel_for(strips, (strips + threads_ - 1) / threads_, threads_, [&](int64_t begin, int64_t end) {
      for (int64_t k = begin; k < end; ++k) body(strips_[k]);
    });
  }

  // Resolves the shape on top of the stack, or pushes the undecided shape that it depends on.
  void resolve_top(std::vector<Member>& stack, std::vector<Member>& overlapping) {
    const Member current = stack.back();
    if (current.state() != kUndecided) return stack.pop_back();
    const Shape& shape = current.strip->index->shape_at(current.position);
    const Bounds bounds = shape.bounds();
    Member best = current;
    uint32_t best_rank = current.rank();
    overlapping.clear();
    for (Strip& strip : strips_) {
      if (!strip.index->tree().bounds().intersects(bounds)) continue;
      const uint32_t self_position = &strip == current.strip ? current.position : UINT32_MAX;
      strip.index->visit_overlaps(
          shape,
          [&](uint32_t position) {
            return (Member{&strip, position}.state() != kSuppressed) & (position != self_position);
          },
          [&](uint32_t position, double value) {
            if (!(value > threshold_)) return;
            const Member other = overlapping.emplace_back(Member{&strip, position});
            if (other.rank() < best_rank) best = other, best_rank = other.rank();
          });
    }
    if (best_rank == current.rank()) {
      for (const Member& other : overlapping) other.set_state(kSuppressed);
      current.set_state(kKept);
    } else if (best.state() == kKept) {
      current.set_state(kSuppressed);
    } else {
      stack.push_back(best);
    }
  }

  double threshold_;
  int64_t threads_;
  std::vector<Strip> strips_;
};

template <class Shape>
void nms(const double* shapes, const int64_t* labels, const int64_t* order, int64_t n, double threshold,
         bool* keep, int64_t threads) {
  Array<uint32_t> ranks(n), starts{0};
  std::iota(ranks.begin(), ranks.end(), 0);
  std::fill_n(keep, n, false);
  if (labels) {
    Array<int64_t> label(n);
    for (uint32_t rank : ranks) label[rank] = labels[order[rank]];
    std::stable_sort(ranks.begin(), ranks.end(), [&](uint32_t p, uint32_t q) { return label[p] < label[q]; });
    for (uint32_t k = 1; k < n; ++k)
      if (label[ranks[k]] != label[ranks[k - 1]]) starts.push_back(k);
  }
  const int64_t classes = starts.size(), inner_threads = classes == 1 ? threads : 1;
  starts.push_back(uint32_t(n));
  parallel_for(classes, 1, threads, [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      const uint32_t* class_ranks = ranks.data() + starts[c];
      auto row = [=](int64_t i) { return shapes + order[class_ranks[i]] * Shape::kFields; };
      Suppression<Shape>(starts[c + 1] - starts[c], row, threshold, inner_threads).run([&](uint32_t i) {
        keep[class_ranks[i]] = true;
      });
    }
  });
}

}  // namespace
}  // namespace rotdet

using namespace rotdet;

int rotdet_nms(int64_t fields, const double* shapes, const int64_t* labels, const int64_t* order, int64_t n,
               double threshold, bool* keep, intptr_t threads) {
  return catch_exceptions([&] {
    dispatch_shape(fields, [&](auto shape) {
      nms<decltype(shape)>(shapes, labels, order, n, threshold, keep, threads);
    });
  });
}

int rotdet_nms_sorted(const double* boxes, int64_t groups, int64_t n, double threshold, bool* keep, intptr_t threads) {
  return catch_exceptions([&] {
    std::fill_n(keep, groups * n, false);
    parallel_for(groups, 1, threads, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) {
        auto row = [=](int64_t i) { return boxes + (group * n + i) * Box::kFields; };
        Suppression<Box>(n, row, threshold, 1).run([&](uint32_t i) { keep[group * n + i] = true; });
      }
    });
  });
}
