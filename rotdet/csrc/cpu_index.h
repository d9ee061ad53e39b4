// A packed R-tree of bounding boxes. Its query time does not depend on a uniform size or distribution.
#pragma once
#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu_memory.h"
#include "geometry.h"

namespace rotdet {

// Sorts 0 .. count by key(i), a float. A radix sort, because building the tree dominates a sparse NMS.
template <class Key>
Array<uint32_t> argsort(uint32_t count, Key key) {
  Array<uint64_t> items(count), buffer(count);
  // The last 8 bits of the mantissa make no difference to the tree.
  uint32_t starts[3][257] = {};
  for (uint32_t i = 0; i < count; ++i) {
    const float value = key(i);
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    items[i] = uint64_t(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | i;
    for (int pass = 0; pass < 3; ++pass) ++starts[pass][(items[i] >> (40 + 8 * pass) & 255) + 1];
  }
  for (int pass = 0; pass < 3; ++pass) {
    std::partial_sum(starts[pass], starts[pass] + 257, starts[pass]);
    for (uint64_t item : items) buffer[starts[pass][item >> (40 + 8 * pass) & 255]++] = item;
    items.swap(buffer);
  }
  return {items.begin(), items.end()};
}

class BoundsTree {
 public:
  explicit BoundsTree(const Array<Bounds>& bounds) : items_(sort_into_strips(bounds)) {
    Array<Bounds> row = add_level(items_.size(), [&](size_t i) { return bounds[items_[i]]; });
    while (row.size() > 1) row = add_level(row.size(), [&](size_t i) { return row[i]; });
    bounds_ = row[0];
  }

  const Bounds& bounds() const { return bounds_; }

  // The indices of the shapes in leaf order, in which adjacent shapes are spatially close.
  const Array<uint32_t>& items() const { return items_; }

  // Calls visit(position) for each shape whose bounds intersect `query`; items()[position] is its index.
  template <class Visit>
  void search(const Bounds& query, Visit&& visit) const {
    descend(levels_.size() - 1, 0, query, visit);
  }

 private:
  static constexpr uint32_t kFanout = 16;

  struct Node {
    float left[kFanout], top[kFanout], right[kFanout], bottom[kFanout];

    void set(size_t i, const Bounds& b) { left[i] = b.left, top[i] = b.top, right[i] = b.right, bottom[i] = b.bottom; }

    ROTDET_INLINE uint32_t find_intersecting_children(const Bounds& query) const {
      static constexpr uint32_t kBit[kFanout] = {1,   2,   4,    8,    16,   32,   64,    128,
                                              256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
      uint32_t hits = 0;
#pragma omp simd reduction(| : hits)
      for (uint32_t i = 0; i < kFanout; ++i)
        hits |= kBit[i] & -uint32_t(query.intersects({left[i], top[i], right[i], bottom[i]}));
      return hits;
    }
  };

  // Adds a level of nodes over child(0 .. count), and returns their bounds.
  template <class Child>
  Array<Bounds> add_level(size_t count, Child child) {
    Array<Node>& nodes = levels_.emplace_back(std::max<size_t>((count + kFanout - 1) / kFanout, 1));
    Array<Bounds> node_bounds(nodes.size());
    for (size_t node = 0; node < nodes.size(); ++node) {
      Bounds merged;
      for (size_t i = node * kFanout; i < (node + 1) * kFanout; ++i) {
        const Bounds child_bounds = i < count ? child(i) : Bounds{};
        nodes[node].set(i % kFanout, child_bounds);
        merged = {minimum(merged.left, child_bounds.left), minimum(merged.top, child_bounds.top),
                  maximum(merged.right, child_bounds.right), maximum(merged.bottom, child_bounds.bottom)};
      }
      node_bounds[node] = merged;
    }
    return node_bounds;
  }

  // Sort-tile-recursive order: vertical strips of equal count, each sorted from top to bottom.
  static Array<uint32_t> sort_into_strips(const Array<Bounds>& bounds) {
    const uint32_t count = uint32_t(bounds.size());
    auto x = [&](uint32_t i) { return bounds[i].left + bounds[i].right; };
    auto y = [&](uint32_t i) { return bounds[i].top + bounds[i].bottom; };
    const Array<uint32_t> by_x = argsort(count, x), by_y = argsort(count, y);
    // Leaves are about square if the strips follow the aspect ratio of the interquartile ranges.
    const uint32_t low = count / 4, high = count * uint64_t(3) / 4;
    const double aspect_ratio = count ? (y(by_y[high]) - y(by_y[low])) / (x(by_x[high]) - x(by_x[low])) : 1;
    const uint32_t per_strip = kFanout * uint32_t(std::sqrt(clamp(aspect_ratio, 0.01, 100.0) * count / kFanout) + 1);
    Array<uint32_t> strip(count), filled(count / per_strip + 1, 0), items(count);
    for (uint32_t rank = 0; rank < count; ++rank) strip[by_x[rank]] = rank / per_strip;
    for (uint32_t i : by_y) items[strip[i] * per_strip + filled[strip[i]]++] = i;
    return items;
  }

  template <class Visit>
  void descend(size_t level, uint32_t node, const Bounds& query, Visit& visit) const {
    for (uint32_t hits = levels_[level][node].find_intersecting_children(query); hits; hits &= hits - 1) {
      const uint32_t child = node * kFanout + __builtin_ctz(hits);
      level == 0 ? visit(child) : descend(level - 1, child, query, visit);
    }
  }

  Array<uint32_t> items_;
  Bounds bounds_;
  Array<Array<Node>> levels_;  // leaves first
};

}  // namespace rotdet
