// The forward pass of the additive MLAAB, in three stages. Each needs the whole result of the one before it.
#include <limits>

#include "kernels.h"
#include "mlaab.h"

namespace {

constexpr Index kRingSlots = 3;  // a shift reads a strip and its two neighbours

class Worker {
 public:
  Worker(const Mlaab& block, const Maps& output)
      : block_(block),
        strips_(block.strips),
        output_(output),
        inputs_(strips_, block.channels, kRingSlots),
        normalised_(strips_, block.channels, kRingSlots),
        expanded_(strips_, block.hidden, kRingSlots),
        narrow_(block.channels, strips_.pixels),
        wide_(std::max(block.channels, block.hidden), strips_.pixels),
        context_(block.head_width, strips_.pixels),
        lines_(2, strips_.padded_width) {}

  // Stage 1: the FEM, the queries and their logits. It is a pipeline in which each shift runs a strip behind.
  void extract_features(Index sample, Index first, Index last) {
    const Kept kept = block_.kept(sample);
    const auto needed = [&](Index strip, Index halo) {
      return strip >= std::max<Index>(first - halo, 0) && strip < std::min(last + halo, strips_.count);
    };
    for (Index lead = first - 2; lead < last + 2; ++lead) {
      if (needed(lead, 2)) normalise(sample, lead);
      if (needed(lead - 1, 1)) expand(kept, sample, lead - 1, block_.training && needed(lead - 1, 0));
      if (needed(lead - 2, 0)) reduce(kept, sample, lead - 2);
    }
  }

  // Stage 2: one head's logits become softmax weights, and these give its summaries.
  void summarise(Index sample, Index number) {
    const Kept kept = block_.kept(sample);
    const Head& head = block_.heads[number];
    for (Index top = 0; top < strips_.height; top += head.tile_height) {
      const Index bottom = std::min(top + head.tile_height, strips_.height);
      softmax_in_tiles(head, kept.weights.from(number), top, bottom);
      const Panel summary = block_.summary(kept.summaries, head, top);
      std::fill_n(summary.data, block_.head_width * summary.stride, 0.0f);
      for (Index row = top; row < bottom; ++row) {
        const Panel weights = kept.weights.image_row(strips_, row).from(number);
        const Panel queries = kept.query.image_row(strips_, row).from(head.first_channel);
        for (Index channel = 0; channel < block_.head_width; ++channel) {
          for (Index column = 0; column < strips_.padded_width; column += kLanes) {
            summary(channel, column) += weights(0, column) * queries(channel, column);
          }
        }
      }
      for (Index channel = 0; channel < block_.head_width; ++channel) {
        sum_across_tiles(strips_, head, summary.row(channel));
      }
    }
  }

  // Stage 3: the keys, the heads' outputs and their projection.
  void attend(Index sample, Index strip) {
    const Kept kept = block_.kept(sample);
    const Index pixels = strips_.pixels_of(strip);
    const Panel middle = kept.middle.strip(strip), keys = block_.training ? kept.key.strip(strip) : wide_;
    block_.norm2.apply(middle, pixels, narrow_);
    block_.key.apply(narrow_, pixels, keys, {}, kept.query.upcoming(strip, block_.channels));
    for (const Head& head : block_.heads) {
      block_.head_output(kept, keys.from(head.first_channel), head, strip, context_, narrow_.from(head.first_channel));
    }
    block_.proj.apply(narrow_, pixels, wide_, middle, kept.middle.upcoming(strip + 1, block_.channels));
    strips_.store(wide_, block_.channels, output_, sample, strip);
  }

 private:
  void normalise(Index sample, Index strip) {
    strips_.load(block_.input, sample, strip, block_.channels, inputs_.strip(strip));
    block_.norm1.apply(inputs_.strip(strip), strips_.pixels_of(strip), normalised_.strip(strip));
  }

  void expand(const Kept& kept, Index sample, Index strip, bool save) {
    const Panel shifted = save ? kept.shifted_input.strip(strip) : narrow_;
    shift(strips_, normalised_, strip, block_.channels, Direction::kForward, shifted);
    block_.expand.apply(shifted, strips_.pixels_of(strip), expanded_.strip(strip), {},
                        strips_.upcoming(block_.input, sample, strip + 2));
  }

  void reduce(const Kept& kept, Index sample, Index strip) {
    const Index pixels = strips_.pixels_of(strip);
    // GELU(0) is 0, so the shift may come before it. The backward pass then finds all it needs in one strip.
    const Panel shifted = block_.training ? kept.shifted_hidden.strip(strip) : wide_;
    shift(strips_, expanded_, strip, block_.hidden, Direction::kForward, shifted);
    apply_gelu(shifted, block_.hidden, pixels, wide_);
    if (block_.heads.empty()) {
      block_.reduce.apply(wide_, pixels, narrow_, inputs_.strip(strip));
      return strips_.store(narrow_, block_.channels, output_, sample, strip);
    }
    block_.reduce.apply(wide_, pixels, kept.middle.strip(strip), inputs_.strip(strip),
                        kept.shifted_input.upcoming(strip + 2, block_.channels));
    block_.norm2.apply(kept.middle.strip(strip), pixels, narrow_);
    block_.query.apply(narrow_, pixels, kept.query.strip(strip), {},
                       kept.shifted_hidden.upcoming(strip + 1, block_.hidden));
    write_logits(kept.query.strip(strip), pixels, kept.weights.strip(strip));
  }

  // The logits are to base 2.
  void write_logits(Panel queries, Index pixels, Panel logits) const {
    const Index width = block_.head_width;
    const float scale = block_.logit_scale * kLog2OfE;
    for (Index head = 0; head < Index(block_.heads.size()); ++head) {
      const float* pool = block_.pool + head * width;
      const Panel own = queries.from(head * width);
      for (Index pixel = 0; pixel < pixels; pixel += kLanes) {
        logits(head, pixel) = scale * sum_of(width, [=](Index channel) { return pool[channel] * own(channel, pixel); });
      }
    }
  }

  // The softmax of one row of tiles, in place. Padding gets no weight.
  void softmax_in_tiles(const Head& head, StripMap logits, Index top, Index bottom) const {
    const Panel peaks = lines_.from(0), totals = lines_.from(1);
    const auto for_each_vector = [&](auto update) {
      for (Index row = top; row < bottom; ++row) {
        const Panel line = logits.image_row(strips_, row);
        for (Index column = 0; column < strips_.padded_width; column += kLanes) update(line, column);
      }
    };
    std::fill_n(peaks.data, strips_.padded_width, std::numeric_limits<float>::lowest());
    for_each_vector([&](Panel line, Index column) { peaks(0, column) = maximum(peaks(0, column), line(0, column)); });
    for (Index left = 0; left < strips_.width; left += head.tile_width) {
      float *first = peaks.data + left, *last = peaks.data + std::min(left + head.tile_width, strips_.width);
      std::fill(first, last, float(*std::max_element(first, last)));
    }
    std::fill_n(totals.data, strips_.padded_width, 0.0f);
    for_each_vector([&](Panel line, Index column) {
      line(0, column) = softmax_weight(line(0, column) - peaks(0, column));
      totals(0, column) += line(0, column);
    });
    sum_across_tiles(strips_, head, totals.data);
    for_each_vector([&](Panel line, Index column) {
      line(0, column) = keep(line(0, column) / totals(0, column), strips_.inside(column));
    });
  }

  const Mlaab& block_;
  const Strips strips_;
  const Maps output_;
  StripBuffer inputs_, normalised_, expanded_;
  Buffer narrow_, wide_, context_, lines_;
};

}  // namespace

void mlaab_forward(const Call& call) {
  const Mlaab block(call);
  std::vector<Worker> workers;
  for (int worker = 0; worker < call.threads; ++worker) workers.emplace_back(block, Maps(call, "out", block.channels));
  for_each_team(call, [&](Team& team) {
    team.share(block.strips.count, [&](Share strips) {
      workers[strips.worker].extract_features(strips.sample, strips.first, strips.last);
    });
    if (block.heads.empty()) return;
    team.share(block.heads.size(), [&](Share heads) {
      for (Index head = heads.first; head < heads.last; ++head) workers[heads.worker].summarise(heads.sample, head);
    });
    team.share(block.strips.count, [&](Share strips) {
      for (Index strip = strips.first; strip < strips.last; ++strip)
        workers[strips.worker].attend(strips.sample, strip);
    });
  });
}
