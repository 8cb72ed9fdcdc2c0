// The forward pass of MLAAN's layers. The first stage ends with the summaries, which the second needs complete.
#include <limits>

#include "kernels.h"
#include "mlaab.h"

namespace {

// The rule for sums under a softmax. Each column has a running peak, and its sums shrink whenever that rises.
struct SoftmaxMean {
  void start(const HeadTiles& tiles, Panel lines) const {
    std::fill_n(lines.row(channels + kPeak), tiles.line_width, std::numeric_limits<float>::lowest());
  }

  // Raises the peaks of a vector of columns. Returns the factors for their old sums, and for sums with this peak.
  Bundle<2> raise_peaks(Panel lines, Index column, Floats peak) const {
    const Floats old_peak = lines(channels + kPeak, column), new_peak = maximum(old_peak, peak);
    lines(channels + kPeak, column) = new_peak;
    return softmax_weights(Bundle<2>{{old_peak - new_peak, peak - new_peak}});
  }

  // Adds a total weight, and the weighted sums(channel), with the factors that `raise_peaks` has given.
  template <class Sums>
  void add(Panel lines, Index column, Bundle<2> factors, Floats total, Sums sums) const {
    lines(channels + kTotal, column) = lines(channels + kTotal, column) * factors[0] + total * factors[1];
    for (Index channel = 0, count = channels; channel < count; ++channel) {
      lines(channel, column) = lines(channel, column) * factors[0] + sums(channel) * factors[1];
    }
  }

  void merge(const HeadTiles& tiles, Panel other, Panel lines) const {
    for (Index column = 0; column < tiles.line_width; column += kLanes) {
      add(lines, column, raise_peaks(lines, column, other(channels + kPeak, column)), other(channels + kTotal, column),
          [=](Index channel) { return load(other.row(channel) + column); });
    }
  }

  void finish(const HeadTiles& tiles, Panel lines) const {
    const Panel softmax = lines.from(channels);
    const Index width = tiles.line_width;
    float* peaks = softmax.row(kPeak);
    std::copy_n(peaks, width, softmax.row(kScratch));
    for (Index left = 0; tiles.width > 1 && left < width; left += tiles.width) {
      float *first = peaks + left, *last = peaks + std::min(left + tiles.width, width);
      std::fill(first, last, float(*std::max_element(first, last)));
    }
    for (Index column = 0; column < width; column += kLanes) {
      softmax(kScratch, column) = softmax_weight(softmax(kScratch, column) - softmax(kPeak, column));
      softmax(kTotal, column) *= softmax(kScratch, column);
    }
    tiles.sum_across(softmax.row(kTotal));
    for (Index column = 0; column < width; column += kLanes) {
      const Floats factor = softmax(kScratch, column) / softmax(kTotal, column);
      for (Index channel = 0; channel < channels; ++channel) lines(channel, column) *= factor;
    }
    for (Index channel = 0; channel < channels; ++channel) tiles.sum_across(lines.row(channel));
  }

  Index channels;
};

class Worker {
 public:
  Worker(const Mlaab& block, TileSums<SoftmaxMean>& summaries, const Maps& output)
      : block_(block),
        strips_(block.strips),
        summaries_(summaries),
        output_(output),
        first_lag_(block.shifts ? strips_.reach : 0),
        second_lag_(block.reduces ? strips_.reach : 0),
        residuals_(strips_, block.is_block ? block.channels : 0, first_lag_ + second_lag_ + 1),
        inputs_(strips_, block.channels, 2 * first_lag_ + 1),
        expanded_(strips_, block.hidden, 2 * second_lag_ + 1),
        narrow_(block.channels, strips_.length),
        wide_(block.widest, strips_.length),
        context_(block.head_width, strips_.length),
        softmax_(3, strips_.length) {}

  // Stage 1: the FEM, the queries and their summaries. It is a pipeline in which each shift runs behind its source.
  void extract_features(Share share) {
    const Kept kept = block_.kept(share.sample);
    const auto needed = [&](Index strip, Index halo) {
      return strip >= std::max<Index>(share.first - halo, 0) && strip < std::min(share.last + halo, strips_.count);
    };
    const Index lag = first_lag_ + second_lag_;
    for (Index lead = share.first - lag; lead < share.last + lag; ++lead) {
      const Index middle = lead - first_lag_, last = lead - lag;
      if (block_.hidden && needed(lead, lag)) read_input(share.sample, lead);
      if (block_.hidden && needed(middle, second_lag_)) expand(kept, share.sample, middle, needed(middle, 0));
      if (block_.reduces && needed(last, 0)) reduce(kept, share.sample, last);
      if (!block_.heads.empty() && needed(last, 0)) summarise(kept, share, last);
    }
  }

  // Stage 2: the keys, the heads' outputs and their projection.
  void attend(Share share) {
    const Kept kept = block_.kept(share.sample);
    for (Index strip = share.first; strip < share.last; ++strip) {
      const Index pixels = strips_.pixels_of(strip);
      const Panel keys = block_.training ? kept.key.strip(strip) : wide_;
      block_.load_attention_input(kept, share.sample, strip, narrow_);
      block_.key.apply(narrow_, pixels, keys, {},
                       block_.is_block ? kept.middle.upcoming(strip + 1, 2 * block_.channels)
                                       : kept.query.upcoming(strip, block_.channels));
      for (const Head& head : block_.heads) {
        block_.head_output(kept, keys.from(head.first_channel), head, strip, context_,
                           narrow_.from(head.first_channel));
      }
      const Panel residual = block_.is_block ? kept.middle.strip(strip) : Panel{};
      block_.proj.apply(narrow_, pixels, wide_, residual, strips_.upcoming(output_, share.sample, strip));
      strips_.store(wide_, block_.channels, output_, share.sample, strip);
    }
  }

 private:
  void read_input(Index sample, Index strip) {
    const Panel loaded = block_.is_block ? residuals_.strip(strip) : inputs_.strip(strip);
    strips_.load(block_.input, sample, strip, block_.channels, loaded);
    if (block_.is_block) block_.norm1.apply(loaded, strips_.pixels_of(strip), inputs_.strip(strip));
  }

  // A strip that is not this worker's own is computed only for the next shift.
  void expand(const Kept& kept, Index sample, Index strip, bool is_own) {
    Panel input = inputs_.strip(strip);
    if (block_.shifts) {
      input = block_.training && is_own ? kept.shifted_input.strip(strip) : narrow_;
      strips_.shift(inputs_, strip, block_.channels, Direction::kForward, input);
    }
    block_.expand.apply(input, strips_.pixels_of(strip), expanded_.strip(strip), {},
                        block_.reduces ? strips_.upcoming(block_.input, sample, strip + first_lag_ + 1)
                                       : strips_.upcoming(output_, sample, strip));
    if (!block_.reduces) strips_.store(expanded_.strip(strip), block_.hidden, output_, sample, strip);
  }

  void reduce(const Kept& kept, Index sample, Index strip) {
    const Index pixels = strips_.pixels_of(strip);
    // GELU(0) is 0, so the shift may come before it. The backward pass then finds all it needs in one strip.
    const Panel shifted = block_.training ? kept.shifted_hidden.strip(strip) : wide_;
    strips_.shift(expanded_, strip, block_.hidden, Direction::kForward, shifted, !block_.training);
    if (block_.training) apply_gelu(shifted, block_.hidden, pixels, wide_);
    const Panel residual = block_.is_block ? residuals_.strip(strip) : Panel{};
    if (block_.heads.empty()) {
      block_.reduce.apply(wide_, pixels, narrow_, residual, strips_.upcoming(output_, sample, strip));
      strips_.store(narrow_, block_.channels, output_, sample, strip);
    } else {
      block_.reduce.apply(wide_, pixels, kept.middle.strip(strip), residual,
                          kept.middle.upcoming(strip + 1, 2 * block_.channels));
    }
  }

  void summarise(const Kept& kept, Share share, Index strip) {
    block_.load_attention_input(kept, share.sample, strip, narrow_);
    block_.query.apply(narrow_, strips_.pixels_of(strip), kept.query.strip(strip), {},
                       block_.is_block ? Upcoming{expanded_.strip(strip + 1).data, expanded_.strip_step}
                                       : strips_.upcoming(block_.input, share.sample, strip + 1));
    for (const Head& head : block_.heads) add_to_summaries(kept, share, strip, head);
  }

  // The steps have separate loops, so that the processor can overlap the long chains of several vectors.
  void add_to_summaries(const Kept& kept, Share share, Index strip, const Head& head) {
    const SoftmaxMean rule = {block_.head_width};
    const Panel queries = kept.query.strip(strip).from(head.first_channel), logits = softmax_,
                factors = softmax_.from(1);
    block_.write_logits(head, queries, strips_.pixels_of(strip), logits);
    summaries_.add(share, strip, head.tiles, kept.summaries, [&](Panel lines, RowPart part) {
      part.for_each_vector(head.tiles.column_step, [=](Index place, Index column, Integers mask) {
        const Bundle<2> both =
            rule.raise_peaks(lines, column, mask ? load(logits.data + place) : broadcast(-kInfinity));
        factors(0, place) = both[0];
        factors(1, place) = both[1];
      });
      part.for_each_vector(head.tiles.column_step, [=](Index place, Index column, Integers mask) {
        rule.add(lines, column, {{factors(0, place), factors(1, place)}}, broadcast(1),
                 [=](Index channel) { return keep(queries(channel, place), mask); });
      });
    });
  }

  const Mlaab& block_;
  const Strips& strips_;
  TileSums<SoftmaxMean>& summaries_;
  const Maps output_;
  const Index first_lag_, second_lag_;  // in strips, of each shift
  StripBuffer residuals_, inputs_, expanded_;
  Buffer narrow_, wide_, context_, softmax_;
};

}  // namespace

void mlaab_forward(const Call& call) {
  const Mlaab block(call);
  const Maps output(call, "out", block.outputs);
  TileSums<SoftmaxMean> summaries(call, block.strips, {block.head_width}, block.heads.size(),
                                  block.head_width + kSoftmaxLines);
  WorkerStates<Worker> workers(call, [&](int) { return Worker(block, summaries, output); });
  for_each_team(call, [&](Team& team) {
    team.share(block.strips.pixels_before, [&](Share share) { workers[share].extract_features(share); });
    if (block.heads.empty()) return;
    team.hand_out(block.heads.size(), [&](Index sample, Index head) {
      summaries.merge(sample, block.heads[head].tiles, block.kept(sample).summaries);
    });
    team.share(block.strips.pixels_before, [&](Share share) { workers[share].attend(share); });
  });
}
