// Overlap of boxes and of quadrilaterals, for host and device.
//
// Neither method builds the intersection polygon. Both integrate along edges with formulas that are
// continuous in the corners, so shared edges and equal boxes are not special cases, and there is no
// branch that prevents vectorizing a loop over pairs.
#pragma once
#include "common.h"

namespace rotdet {

// An axis-aligned bounding box. The default one intersects nothing.
struct Bounds {
  float left = INFINITY, top = INFINITY, right = -INFINITY, bottom = -INFINITY;

  ROTDET_INLINE bool intersects(const Bounds& other) const {
    return (left <= other.right) & (other.left <= right) & (top <= other.bottom) & (other.top <= bottom);
  }
};

// Rounding to float is monotonic, so the bounds of overlapping shapes still intersect.
ROTDET_INLINE Bounds make_bounds(double left, double top, double right, double bottom) {
  return {float(left), float(top), float(right), float(bottom)};
}

struct Box {
  static constexpr int kFields = 5;
  double x, y, half_w, half_h, cosine, sine;

  // A box with a non-finite number or no area becomes the empty box.
  static ROTDET_INLINE Box read(const double* v) {
    if (!(are_all_bounded(v, kFields) && v[2] > 0 && v[3] > 0)) return {0, 0, 0, 0, 1, 0};
    if (v[4] == 0) return {v[0], v[1], v[2] / 2, v[3] / 2, 1, 0};  // anchors and proposals
    return {v[0], v[1], v[2] / 2, v[3] / 2, cos(v[4]), sin(v[4])};
  }

  ROTDET_INLINE double area() const { return 4 * half_w * half_h; }

  ROTDET_INLINE Bounds bounds() const {
    if (!(area() > 0)) return {};
    const double extent_x = half_w * fabs(cosine) + half_h * fabs(sine);
    const double extent_y = half_w * fabs(sine) + half_h * fabs(cosine);
    return make_bounds(x - extent_x, y - extent_y, x + extent_x, y + extent_y);
  }

  // This box in the coordinates in which `frame` is axis-aligned at the origin.
  ROTDET_INLINE Box relative_to(const Box& frame) const {
    const double dx = x - frame.x, dy = y - frame.y;
    return {dx * frame.cosine + dy * frame.sine,
            dy * frame.cosine - dx * frame.sine,
            half_w,
            half_h,
            cosine * frame.cosine + sine * frame.sine,
            sine * frame.cosine - cosine * frame.sine};
  }
};

ROTDET_INLINE double safe_inverse(double value) { return 1 / (fabs(value) < 1e-100 ? 1e-100 : value); }

// An edge, middle + t * (dx, dy) for t in [-1, 1], clipped to an axis-aligned box at the origin.
struct ClippedEdge {
  double enter, leave;  // the range of t inside the box
  double area;          // the integral of x dy along the edge, with every point clamped into the box

  ROTDET_INLINE ClippedEdge(const Box& box, double x, double y, double dx, double dy, double inv_dx,
                            double inv_dy) {
    const double at_y0 = -y * inv_dy, span_y = box.half_h * fabs(inv_dy);
    const double at_x0 = -x * inv_dx, span_x = box.half_w * fabs(inv_dx);
    const double first = clamp(at_y0 - span_y, -1.0, 1.0), last = clamp(at_y0 + span_y, -1.0, 1.0);
    enter = clamp(at_x0 - span_x, first, last);
    leave = clamp(at_x0 + span_x, first, last);
    // Clamped x is constant, then linear from enter to leave, then constant again.
    const double x_first = clamp(x + first * dx, -box.half_w, box.half_w);
    const double x_last = clamp(x + last * dx, -box.half_w, box.half_w);
    const double middle = (enter + leave) / 2;
    area = dy * (x_first * (middle - first) + x_last * (last - middle));
  }
};

// The four edges of b clipped to a, each directed clockwise on screen and named for its position in b.
struct ClippedBox {
  ClippedEdge top, right, bottom, left;

  static ROTDET_INLINE ClippedBox of(const Box& a, const Box& b) {
    const Box local = b.relative_to(a);
    const double x = local.x, y = local.y;
    const double wx = b.half_w * local.cosine, wy = b.half_w * local.sine;
    const double hx = -b.half_h * local.sine, hy = b.half_h * local.cosine;
    const double inv_wx = safe_inverse(wx), inv_wy = safe_inverse(wy);
    const double inv_hx = safe_inverse(hx), inv_hy = safe_inverse(hy);
    return {{a, x - hx, y - hy, wx, wy, inv_wx, inv_wy},
            {a, x + wx, y + wy, hx, hy, inv_hx, inv_hy},
            {a, x + hx, y + hy, -wx, -wy, -inv_wx, -inv_wy},
            {a, x - wx, y - wy, -hx, -hy, -inv_hx, -inv_hy}};
  }

  // Clamping b's outline into a gives a closed curve around exactly their intersection.
  ROTDET_INLINE double area() const { return top.area + right.area + bottom.area + left.area; }
};

ROTDET_INLINE double raw_intersection(const Box& a, const Box& b) { return ClippedBox::of(a, b).area(); }

// Any simple quadrilateral, convex or not, of either winding.
struct Quad {
  static constexpr int kFields = 8;
  double x[4], y[4], slope[4], signed_area;

  static ROTDET_INLINE Quad read(const double* v) {
    Quad quad{};
    if (!are_all_bounded(v, kFields)) return quad;
    for (int i = 0; i < 4; ++i) {
      const int next = (i + 1) % 4;
      quad.x[i] = v[2 * i];
      quad.y[i] = v[2 * i + 1];
      quad.slope[i] = (v[2 * next + 1] - v[2 * i + 1]) * safe_inverse(v[2 * next] - v[2 * i]);
    }
    quad.signed_area = ((v[4] - v[0]) * (v[7] - v[3]) - (v[5] - v[1]) * (v[6] - v[2])) / 2;
    return quad;
  }

  ROTDET_INLINE double area() const { return fabs(signed_area); }

  ROTDET_INLINE Bounds bounds() const {
    if (!(area() > 0)) return {};
    return make_bounds(
        minimum(minimum(x[0], x[1]), minimum(x[2], x[3])), minimum(minimum(y[0], y[1]), minimum(y[2], y[3])),
        maximum(maximum(x[0], x[1]), maximum(x[2], x[3])), maximum(maximum(y[0], y[1]), maximum(y[2], y[3])));
  }
};

// A polygon is a signed sum of the regions under its edges, and two such regions share the area under
// the lower edge. With min(p, q) = (p + q - |p - q|) / 2, all but the gaps |p - q| cancel in the sum.
ROTDET_INLINE double raw_intersection(const Quad& a, const Quad& b) {
  double total = 0;
  for (int i = 0; i < 4; ++i) {
    const double a_from = a.x[i], a_to = a.x[(i + 1) % 4];
    ROTDET_UNROLL
    for (int j = 0; j < 4; ++j) {
      const double b_from = b.x[j], b_to = b.x[(j + 1) % 4];
      const double left = maximum(minimum(a_from, a_to), minimum(b_from, b_to));
      const double right = minimum(maximum(a_from, a_to), maximum(b_from, b_to));
      const double y_offset = a.y[i] - b.y[j];
      const double gap0 = y_offset + a.slope[i] * (left - a_from) - b.slope[j] * (left - b_from);
      const double gap1 = y_offset + a.slope[i] * (right - a_from) - b.slope[j] * (right - b_from);
      const double twice_mean_gap = (gap0 * gap0 + gap1 * gap1 + 2 * maximum(gap0 * gap1, 0.0)) /
                                    maximum(fabs(gap0) + fabs(gap1), 1e-100);
      const double between = right > left ? (right - left) * twice_mean_gap : 0.0;
      total += (a_to - a_from) * (b_to - b_from) > 0 ? -between : between;
    }
  }
  return a.signed_area * b.signed_area > 0 ? total / 4 : -total / 4;
}

template <class Shape>
ROTDET_INLINE double intersection(const Shape& a, const Shape& b) {
  return clamp(raw_intersection(a, b), 0.0, minimum(a.area(), b.area()));
}

// Rounded to ten decimal places, so that shapes that only touch give 0 and an exact 0.5 is not above 0.5.
ROTDET_INLINE double iou_from_areas(double overlap, double area_sum) {
  return rint(overlap / maximum(area_sum - overlap, 1e-300) * 1e10) / 1e10;
}

template <class Shape>
ROTDET_INLINE double iou(const Shape& a, const Shape& b) {
  return iou_from_areas(intersection(a, b), a.area() + b.area());
}

template <class Shape>
ROTDET_INLINE void aligned_iou(const double* a, const double* b, int64_t i, double* out, double* overlap_out) {
  const Shape first = Shape::read(a + i * Shape::kFields), second = Shape::read(b + i * Shape::kFields);
  const double overlap = first.bounds().intersects(second.bounds()) ? intersection(first, second) : 0.0;
  out[i] = iou_from_areas(overlap, first.area() + second.area());
  if (overlap_out) overlap_out[i] = overlap;
}

// d IoU / d (cx, cy, w, h, angle) of b. The intersection grows by each edge's outward speed,
// integrated over the part of that edge inside a.
ROTDET_INLINE void iou_gradient(const Box& a, const Box& b, double* out) {
  for (int i = 0; i < 5; ++i) out[i] = 0;
  if (!a.bounds().intersects(b.bounds())) return;
  const ClippedBox edges = ClippedBox::of(a, b);
  const ClippedEdge edge_list[4] = {edges.top, edges.right, edges.bottom, edges.left};
  double length[4], angle_derivative = 0;
  for (int i = 0; i < 4; ++i) {
    const double half = i % 2 ? b.half_h : b.half_w;
    length[i] = half * (edge_list[i].leave - edge_list[i].enter);
    angle_derivative -= length[i] * half * (edge_list[i].leave + edge_list[i].enter) / 2;
  }
  const double along_w = length[1] - length[3], along_h = length[2] - length[0];
  const double overlap = clamp(edges.area(), 0.0, minimum(a.area(), b.area()));
  const double union_area = a.area() + b.area() - overlap;
  const double d_overlap = (union_area + overlap) / (union_area * union_area);
  const double d_area = -overlap / (union_area * union_area);
  out[0] = d_overlap * (along_w * b.cosine - along_h * b.sine);
  out[1] = d_overlap * (along_w * b.sine + along_h * b.cosine);
  out[2] = d_overlap * (length[1] + length[3]) / 2 + d_area * 2 * b.half_h;
  out[3] = d_overlap * (length[0] + length[2]) / 2 + d_area * 2 * b.half_w;
  out[4] = d_overlap * angle_derivative;
}

// Max-IoU assignment. IoUs are compared as floats, so that anchors that tie in exact arithmetic tie here.
struct MatchRule {
  static constexpr int64_t kBackground = -1, kIgnored = -2;
  float positive, negative, rescue;

  ROTDET_INLINE int64_t match_by_threshold(float best_iou, int64_t best_object) const {
    if (best_iou >= positive && best_iou > 0) return best_object;
    return best_iou < negative || best_iou == 0 ? kBackground : kIgnored;
  }

  // An object is also assigned its max-IoU anchors, unless it overlaps none.
  ROTDET_INLINE bool rescues(float overlap, float object_best) const {
    return overlap == object_best && overlap > 0 && overlap >= rescue;
  }
};

// Calls body(Box{}) or body(Quad{}).
template <class Body>
void dispatch_shape(int64_t fields, Body body) {
  fields == Box::kFields ? body(Box{}) : body(Quad{});
}

}  // namespace rotdet
