// CPU loops for AlignConv's and RoIAlign's sampling, vectorized along the channels.
#include "cpu_threads.h"
#include "sampling.h"

namespace rotdet {
namespace {

// The pixels that one row sums, with their weights. The samples of a small bin often share pixels.
template <class Real>
struct Taps {
  std::vector<std::pair<int64_t, Real>> list;

  template <class Sampler>
  void collect(const Sampler& sampler, int row) {
    constexpr size_t kSearchDepth = 8;
    list.clear();
    sampler.visit_taps(row, [&](int64_t pixel, Real weight) {
      const int64_t offset = pixel * sampler.shape.channels;
      for (size_t k = list.size() - minimum(list.size(), kSearchDepth); k < list.size(); ++k)
        if (list[k].first == offset) return void(list[k].second += weight);
      list.emplace_back(offset, weight);
    });
  }

  // Sums kWidth channels in registers.
  template <int kWidth>
  ROTDET_INLINE void sum_block(const Real* __restrict features, Real* __restrict out) const {
    Real total[kWidth] = {};
    for (const auto& tap : list) {
      const Real weight = tap.second, *pixel = features + tap.first;
#pragma omp simd
      for (int c = 0; c < kWidth; ++c) total[c] += weight * pixel[c];
    }
    std::copy_n(total, kWidth, out);
  }

  void sum(const Real* features, Real* out, int64_t channels) const {
    int64_t c = 0;
    for (; c + 32 <= channels; c += 32) sum_block<32>(features + c, out + c);
    for (; c + 8 <= channels; c += 8) sum_block<8>(features + c, out + c);
    for (; c < channels; ++c) sum_block<1>(features + c, out + c);
  }

  void scatter_add(Real* __restrict features, const Real* __restrict row, int64_t channels) const {
    for (auto [offset, weight] : list)
      for (int64_t c = 0; c < channels; ++c) features[offset + c] += weight * row[c];
  }
};

// Applies an OrientationShift to rows of channels. A source is either a fixed offset ahead or one
// field before that, so two shifted loads and a selection replace a lookup for each channel.
template <class Real>
class OrientationShifter {
 public:
  OrientationShifter(int64_t channels, int orientations)
      : channels_(channels), orientations_(orientations), orientation_(channels), padded_(channels + 2 * orientations) {
    for (int64_t c = 0; c < channels; ++c) orientation_[c] = int(c % orientations);
  }

  Real* input() { return padded_.data() + orientations_; }

  void apply(const OrientationShift<Real> shift, Real* __restrict out) {
    const int n = orientations_;
    const Real *near = input() + shift.near, *far = input() + shift.far;
    for (int64_t c = 0; c < channels_; ++c) {
      const Real near_ahead = near[c], near_behind = near[c - n], far_ahead = far[c], far_behind = far[c - n];
      out[c] = (1 - shift.far_weight) * (orientation_[c] + shift.near < n ? near_ahead : near_behind) +
               shift.far_weight * (orientation_[c] + shift.far < n ? far_ahead : far_behind);
    }
  }

 private:
  int64_t channels_;
  int orientations_;
  std::vector<int> orientation_;
  std::vector<Real> padded_;
};

template <class Sampler, class Real>
void gather(const typename Sampler::Job& job, int orientations, const Real* features, Real* samples, int64_t threads) {
  const int64_t rows = Sampler::rows(job), channels = job.shape.channels;
  parallel_for(job.count, 1 + 131072 / (rows * channels + 1), threads, [&](int64_t begin, int64_t end) {
    Taps<Real> taps;
    OrientationShifter<Real> shifter(channels, orientations);
    for (int64_t item = begin; item < end; ++item) {
      if (Sampler::is_skipped(job, item)) continue;
      const Sampler sampler(job, item);
      for (int row = 0; row < rows; ++row) {
        Real* out = samples + (item * rows + row) * channels;
        taps.collect(sampler, row);
        taps.sum(features, orientations > 1 ? shifter.input() : out, channels);
        if (orientations > 1) shifter.apply(sampler.shift, out);
      }
    }
  });
}

// Each thread owns a range of channels: no atomics, and the same sums for any thread count.
template <class Sampler, class Real>
void scatter(const typename Sampler::Job& job, int orientations, Real* features, const Real* samples, int64_t threads) {
  const int64_t rows = Sampler::rows(job), channels = job.shape.channels;
  const int64_t unit = orientations * (16 % orientations ? 16 : 16 / orientations);
  const int64_t grain = (channels / threads / unit + (channels % (threads * unit) != 0)) * unit;
  parallel_for(channels, maximum(grain, unit), threads, [&](int64_t begin, int64_t end) {
    const int64_t width = end - begin;
    Taps<Real> taps;
    OrientationShifter<Real> shifter(width, orientations);
    std::vector<Real> shifted(width);
    for (int64_t item = 0; item < job.count; ++item) {
      if (Sampler::is_skipped(job, item)) continue;
      const Sampler sampler(job, item);
      for (int row = 0; row < rows; ++row) {
        const Real* values = samples + (item * rows + row) * channels + begin;
        if (orientations > 1) {
          std::copy_n(values, width, shifter.input());
          shifter.apply(sampler.shift.transposed(), shifted.data());
          values = shifted.data();
        }
        taps.collect(sampler, row);
        taps.scatter_add(features + begin, values, width);
      }
    }
  });
}

template <template <class> class Sampler, class Job>
int sample(const Job& job, int orientations, void* features, void* samples, int64_t dtype, bool backward,
           int64_t threads) {
  auto run = [&](auto real) {
    using Real = decltype(real);
    Real *from = static_cast<Real*>(features), *to = static_cast<Real*>(samples);
    backward ? scatter<Sampler<Real>>(job, orientations, from, to, threads)
             : gather<Sampler<Real>>(job, orientations, from, to, threads);
  };
  return catch_exceptions([&] { dtype == kFloat64 ? run(double{}) : run(float{}); });
}

}  // namespace
}  // namespace rotdet

using namespace rotdet;

int rotdet_align_sample(const AlignTaps* taps, void* features, void* samples, int64_t dtype, int64_t backward,
                        intptr_t threads) {
  return sample<AlignSampler>(*taps, 1, features, samples, dtype, backward, threads);
}

int rotdet_roi_sample(const RoiBins* bins, void* features, void* samples, int64_t dtype, int64_t backward,
                      intptr_t threads) {
  return sample<RoiSampler>(*bins, int(bins->orientations), features, samples, dtype, backward, threads);
}
