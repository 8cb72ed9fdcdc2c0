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
  explicit Statistics(Index entries)
      : sum(entries), squares(entries), lowest(entries, kInfinity), highest(entries, -kInfinity) {}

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

class Pool {
 public:
  Pool(const Call& call, Team& team)
      : call_(call),
        team_(team),
        pixels_(call.integer("height") * call.integer("width")),
        channels_(call.integer("channels")),
        entries_(call.integer("entries")),
        input_(call, "x", channels_),
        similarity_(call, "similarity", entries_),
        norm_weight_(call.floats("adr.norm_weight", entries_)),
        pooled_(call.floats("pooled", call.integer("batch") * entries_ * channels_)),
        gains_(team.samples, entries_),
        best_(team.samples, entries_) {}

  void run() {
    find_gains();
    std::vector<std::vector<Buffer>> sums(team_.samples);  // for each sample and worker
    for (std::vector<Buffer>& parts : sums) parts.resize(team_.size);
    team_.share(pixels_,
                [&](Share share) { sums[own(share.sample)][share.worker - team_.leader] = weighted_sums(share); });
    team_.hand_out(entries_, [&](Index sample, Index entry) {
      const auto total = [&](Index row) {
        float value = 0;
        for (const Buffer& part : sums[own(sample)]) value += part.data ? part.row(row)[entry] : 0;
        return value;
      };
      const float weight = total(channels_);
      float* out = pooled_ + (sample * entries_ + entry) * channels_;
      for (Index channel = 0; channel < channels_; ++channel) out[channel] = total(channel) / weight;
    });
  }

 private:
  // A sample's number within the team.
  Index own(Index sample) const { return sample - team_.first_sample; }

  void find_gains() {
    std::vector<std::vector<Statistics>> parts(team_.samples, std::vector(team_.size, Statistics(entries_)));
    team_.share(pixels_, [&](Share share) {
      Statistics& part = parts[own(share.sample)][share.worker - team_.leader];
      for (Index first = share.first; first < share.last; first += kPixelsAtOnce) {
        part.add(similarity_.tokens(share.sample), first, std::min(first + kPixelsAtOnce, share.last));
      }
    });
    gains_.clear();
    best_.clear();
    for (Index sample = 0; sample < team_.samples; ++sample) {
      Statistics all(entries_);
      for (Index entry = 0; entry < entries_; ++entry) {
        for (const Statistics& part : parts[sample]) {
          all.merge(entry, part.sum[entry], part.squares[entry], part.lowest[entry], part.highest[entry]);
        }
        const double mean = all.sum[entry] / pixels_;
        const double variance = std::max(all.squares[entry] / pixels_ - mean * mean, 0.0);
        const float gain = norm_weight_[entry] * kLog2OfE / std::sqrt(float(variance) + kEpsilon);
        gains_.row(sample)[entry] = gain;
        best_.row(sample)[entry] = gain < 0 ? all.lowest[entry] : all.highest[entry];
      }
    }
  }

  // A row for each channel, and then one for the weights themselves.
  Buffer weighted_sums(Share share) const {
    const Tokens input = input_.tokens(share.sample), similarities = similarity_.tokens(share.sample);
    Buffer sums(channels_ + 1, entries_);
    const Buffer weights(kPixelsAtOnce, entries_), part(channels_ + 1, entries_);
    Factor tokens;
    sums.clear();
    for (Index first = share.first; first < share.last; first += kPixelsAtOnce) {
      const Index count = std::min(kPixelsAtOnce, share.last - first);
      for (Index entry = 0; entry < entries_; entry += kLanes) {
        const Floats gain = gains_(own(share.sample), entry), best = best_(own(share.sample), entry);
        part(channels_, entry) = sum_of(count, [&](Index pixel) {
          const Floats similarity = load_at_most(similarities.token(first + pixel) + entry, entries_ - entry);
          const Floats weight = softmax_weight(gain * (similarity - best));
          weights(pixel, entry) = weight;
          return weight;
        });
      }
      // Each part is summed from zero. Small terms would be lost if they went straight into the large sums.
      tokens.assign(Matrix{input.token(first), count, channels_, input.step, 1}.transposed(), call_.bf16);
      multiply(tokens, weights, entries_, part);
      for (Index row = 0; row <= channels_; ++row) add_to_token(part.row(row), entries_, sums.row(row));
    }
    return sums;
  }

  const Call& call_;
  Team& team_;
  const Index pixels_, channels_, entries_;
  const Maps input_, similarity_;
  const float* const norm_weight_;
  float* const pooled_;
  Buffer gains_, best_;  // a row for each sample. The best similarity is the one that gets the largest weight.
};

}  // namespace

void atd_pool(const Call& call) {
  for_each_team(call, [&](Team& team) { Pool(call, team).run(); });
}
