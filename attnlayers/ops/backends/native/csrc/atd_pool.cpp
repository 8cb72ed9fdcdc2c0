// ops.pool_by_similarity: for each dictionary entry, the mean of the pixels under a softmax over the pixels of their
// normalised similarity to it. The norm's mean and bias cancel in the softmax, which leaves only its gain.
//
// Here the entries are in the lanes.
#include <cmath>
#include <vector>

#include "kernels.h"

namespace {

constexpr Index kPixelsAtOnce = 96;
constexpr float kEpsilon = 1e-5f;

// One worker's statistics of each entry's similarity. The sums are of its difference from the first pixel's, so that
// the variance does not come from subtracting two nearly equal numbers.
struct Statistics {
  explicit Statistics(Index entries) : sum(entries), squares(entries), lowest(entries, 1), highest(entries, 0) {}

  void add(Tokens similarity, Index first, Index last) {
    const Index entries = sum.size();
    for (Index entry = 0; entry < entries; entry += kLanes) {
      const Index remaining = entries - entry;
      const Floats origin = load_at_most(similarity.token(0) + entry, remaining);
      Floats differences{}, squared{}, low = origin, high = origin;
      for (Index pixel = first; pixel < last; ++pixel) {
        const Floats value = load_at_most(similarity.token(pixel) + entry, remaining);
        differences += value - origin;
        squared += (value - origin) * (value - origin);
        low = minimum(low, value);
        high = maximum(high, value);
      }
      for (int lane = 0; lane < kLanes && lane < remaining; ++lane) {
        merge(entry + lane, differences[lane], squared[lane], low[lane], high[lane]);
      }
    }
  }

  void merge(Index entry, double differences, double squared, float low, float high) {
    sum[entry] += differences;
    squares[entry] += squared;
    lowest[entry] = std::min(lowest[entry], low);
    highest[entry] = std::max(highest[entry], high);
  }

  std::vector<double> sum, squares;
  std::vector<float> lowest, highest;
};

class SamplePool {
 public:
  SamplePool(const Call& call, Index sample, const Team& team)
      : call_(call),
        team_(team),
        pixels_(call.integer("height") * call.integer("width")),
        channels_(call.integer("channels")),
        entries_(call.integer("entries")),
        input_(Maps(call, "x").tokens(sample)),
        similarity_(Maps(call, "similarity").tokens(sample)),
        softmax_(2, entries_) {}

  // `out` is (entries, channels).
  void run(float* out) {
    find_gains();
    std::vector<Buffer> sums(call_.threads);
    team_.share(pixels_, [&](int worker, Index first, Index last) { sums[worker] = weighted_sums(first, last); });
    const auto total = [&](Index row, Index entry) {
      float value = 0;
      for (const Buffer& part : sums) value += part.data ? part.row(row)[entry] : 0;
      return value;
    };
    for (Index entry = 0; entry < entries_; ++entry) {
      const float weight = total(channels_, entry);
      for (Index channel = 0; channel < channels_; ++channel)
        out[entry * channels_ + channel] = total(channel, entry) / weight;
    }
  }

 private:
  void find_gains() {
    std::vector<Statistics> parts(call_.threads, Statistics(entries_));
    team_.share(pixels_, [&](int worker, Index first, Index last) {
      for (; first < last; first += kPixelsAtOnce)
        parts[worker].add(similarity_, first, std::min(first + kPixelsAtOnce, last));
    });
    Statistics all(entries_);
    const float* norm_weight = call_.floats("adr.norm_weight");
    softmax_.clear();
    for (Index entry = 0; entry < entries_; ++entry) {
      for (const Statistics& part : parts) {
        all.merge(entry, part.sum[entry], part.squares[entry], part.lowest[entry], part.highest[entry]);
      }
      const double mean = all.sum[entry] / pixels_,
                   variance = std::max(all.squares[entry] / pixels_ - mean * mean, 0.0);
      const float gain = norm_weight[entry] * kLog2OfE / std::sqrt(float(variance) + kEpsilon);
      softmax_.row(kGain)[entry] = gain;
      softmax_.row(kBest)[entry] = gain < 0 ? all.lowest[entry] : all.highest[entry];
    }
  }

  // A row for each channel, and then one for the weights themselves.
  Buffer weighted_sums(Index first, Index last) const {
    Buffer sums(channels_ + 1, entries_);
    const Buffer weights(kPixelsAtOnce, entries_), part(channels_ + 1, entries_);
    Factor tokens;
    sums.clear();
    for (; first < last; first += kPixelsAtOnce) {
      const Index count = std::min(kPixelsAtOnce, last - first);
      for (Index entry = 0; entry < entries_; entry += kLanes) {
        const Floats gain = softmax_(kGain, entry), best = softmax_(kBest, entry);
        part(channels_, entry) = sum_of(count, [&](Index pixel) {
          const Floats similarity = load_at_most(similarity_.token(first + pixel) + entry, entries_ - entry);
          const Floats weight = softmax_weight(gain * (similarity - best));
          weights(pixel, entry) = weight;
          return weight;
        });
      }
      // Each part is summed from zero. Small terms would be lost if they went straight into the large sums.
      tokens.assign(Matrix{input_.token(first), count, channels_, input_.step, 1}.transposed(), call_.bf16);
      multiply(tokens, weights, entries_, part);
      for (Index row = 0; row <= channels_; ++row) add_to_token(part.row(row), entries_, sums.row(row));
    }
    return sums;
  }

  enum SoftmaxRow { kGain, kBest };  // the best similarity is the one that gets the largest weight

  const Call& call_;
  const Team& team_;
  const Index pixels_, channels_, entries_;
  const Tokens input_, similarity_;
  Buffer softmax_;
};

}  // namespace

void atd_pool(const Call& call) {
  float* pooled = call.floats("pooled");
  const Index size = call.integer("entries") * call.integer("channels");
  for_each_sample(call,
                  [&](Index sample, const Team& team) { SamplePool(call, sample, team).run(pooled + sample * size); });
}
