// ops.additive_context, forward and backward: out = k summary, where a tile's summary is the mean of its queries under
// the softmax of its logits. There is too little arithmetic to repay panels, so it works on the tokens as they lie.
//
// The map is cut into bands of a few rows. Each band sums its part of each tile, and the parts are then added up.
#include <cmath>

#include "kernels.h"

namespace {

// A record holds one head's channels of a sum over a tile, and then these. A logit's weight in the softmax is
// exp(logit - peak) / total. A line has a record for each head of each tile in a row of tiles.
enum Field { kPeak, kTotal, kFields };

// Rows within one row of tiles.
struct Band {
  Index sample, top, bottom;
  float *parts, *summaries;  // two lines: the band's own, and the finished one of its tiles
  float* weights;            // scratch, for each head of each pixel of a row
};

// One head of one pixel of a row.
struct Place {
  Index column, head, head_width;
  Index number;  // counts the heads of all pixels of the row
  Index record;  // where its record starts in a line

  float& logit(Tokens row) const { return row.data[column * row.step + head]; }
  float& field(float* line, Field name) const { return line[record + head_width + name]; }

  // It also fetches a later pixel, since the processor does not foresee the steps through a slice of the channels.
  float* channels(Tokens row) const {
    constexpr Index kAhead = 32;
    float* first = row.data + column * row.step + head * head_width;
    __builtin_prefetch(first + kAhead * row.step);
    return first;
  }

  // Calls visit(read, write) for each vector of the channels. Both take the address of the head's first channel.
  template <class Visit>
  [[gnu::always_inline]] void for_each_vector(Visit visit) const {
    Index done = 0;
    for (; done + kLanes <= head_width; done += kLanes) {
      visit([=](const float* source) { return load(source + done); },
            [=](float* target, Floats values) { store(target + done, values); });
    }
    if (const Index rest = head_width - done) {
      visit([=](const float* source) { return load_part(source + done, rest); },
            [=](float* target, Floats values) { store_part(target + done, values, rest); });
    }
  }
};

// The tiles along one axis of the map.
struct Axis {
  Axis(Index map_length, Index tile_length, Index shift)
      : length(map_length), size(tile_length), lead((size - shift) % size), tiles(divide_up(length + lead, size)) {}

  Index start(Index tile) const { return std::clamp<Index>(tile * size - lead, 0, length); }

  const Index length, size, lead, tiles;  // `lead` is what the border cuts from the first tile
};

class Context {
 public:
  explicit Context(const Call& call)
      : heads(call.integer("heads")),
        head_width(call.integer("head_width")),
        down(call.integer("height"), call.integer("tile_height"), call.integer("top")),
        across(call.integer("width"), call.integer("tile_width"), call.integer("left")),
        line_floats(across.tiles * heads * (head_width + kFields)),
        q(call, "q", heads * head_width),
        k(call, "k", heads * head_width),
        logits(call, "logits", heads),
        summaries_(call.floats("summaries", call.integer("batch") * down.tiles * line_floats)) {
    constexpr Index kBandsForEachThread = 8, kLongestSum = 2048;  // a longer sum would lose bits
    const Index even_share = call.integer("batch") * down.length / (kBandsForEachThread * call.threads);
    const Index rows = std::max<Index>(1, std::min(even_share, kLongestSum / across.size));
    for (Index tile_row = 0; tile_row < down.tiles; ++tile_row) {
      bands_before_.push_back(tops_.size());
      for (Index top = down.start(tile_row); top < down.start(tile_row + 1); top += rows) tops_.push_back(top);
    }
    bands_before_.push_back(tops_.size());
    tops_.push_back(down.length);
  }

  // Calls before(band) for each band. Then it calls merge(records, count, summary) for each head of each tile, with a
  // row of `records` for each of its bands. At last it calls after(band).
  template <class Before, class Merge, class After>
  void run(const Call& call, Before before, Merge merge, After after) const {
    for_each_team(call, [&](Team& team) {
      const Index bands = bands_before_.back();
      const Buffer parts(team.samples * bands, line_floats);
      const auto parts_of = [&](Index sample) { return parts.from((sample - team.first_sample) * bands); };
      const auto for_each_band = [&](auto work) {
        team.share(tops_, [&](Share share) {
          std::vector<float> weights(round_up(across.length * heads, kLanes));
          for (Index band = share.first; band < share.last; ++band) {
            float* line = summaries(share.sample, (tops_[band] + down.lead) / down.size);
            work(Band{share.sample, tops_[band], tops_[band + 1], parts_of(share.sample).row(band), line,
                      weights.data()});
          }
        });
      };
      for_each_band(before);
      team.hand_out(down.tiles * across.tiles, [&](Index sample, Index tile) {
        const Index tile_row = tile / across.tiles, first = bands_before_[tile_row], last = bands_before_[tile_row + 1];
        for (Index head = 0; head < heads; ++head) {
          const Index record = (tile % across.tiles * heads + head) * (head_width + kFields);
          merge(parts_of(sample).from(first, record), last - first, summaries(sample, tile_row) + record);
        }
      });
      for_each_band(after);
    });
  }

  Tokens row_of(const Maps& maps, Band band, Index row) const { return maps.tokens(band.sample, row * across.length); }

  template <class Visit>
  [[gnu::always_inline]] void for_each_place(Visit visit) const {
    const Index count = heads, width = head_width, record_floats = width + kFields;
    for (Index tile = 0, column = 0; tile < across.tiles; ++tile) {
      for (const Index right = across.start(tile + 1); column < right; ++column) {
        for (Index head = 0; head < count; ++head) {
          visit(Place{column, head, width, column * count + head, (tile * count + head) * record_floats});
        }
      }
    }
  }

  // Writes exp(logit - peak) for one row, with the peaks of this line.
  void write_weights(Band band, Index row, float* line) const {
    const Tokens own = row_of(logits, band, row);
    for_each_place(
        [=](Place place) { band.weights[place.number] = (place.logit(own) - place.field(line, kPeak)) * kLog2OfE; });
    exponentiate({band.weights, kLanes}, divide_up(across.length * heads, kLanes), Floats{});
  }

  const Index heads, head_width;
  const Axis down, across;
  const Index line_floats;
  const Maps q, k, logits;

 private:
  float* summaries(Index sample, Index tile_row) const {
    return summaries_ + (sample * down.tiles + tile_row) * line_floats;
  }

  float* summaries_;
  std::vector<Index> tops_, bands_before_;  // of each band, and before each row of tiles. Both end with the total.
};

}  // namespace

void additive_forward(const Call& call) {
  const Context context(call);
  const Index width = context.head_width;
  const Maps out(call, "out", context.heads * width);

  const auto summarise = [&](Band band) {
    std::fill_n(band.parts, context.line_floats, 0.0f);
    for (Index record = 0; record < context.line_floats; record += width + kFields) {
      band.parts[record + width + kPeak] = std::numeric_limits<float>::lowest();
    }
    for (Index row = band.top; row < band.bottom; ++row) {
      const Tokens logits = context.row_of(context.logits, band, row);
      context.for_each_place([=](Place place) {
        place.field(band.parts, kPeak) = std::max(place.field(band.parts, kPeak), place.logit(logits));
      });
    }
    for (Index row = band.top; row < band.bottom; ++row) {
      const Tokens queries = context.row_of(context.q, band, row);
      context.write_weights(band, row, band.parts);
      context.for_each_place([=](Place place) {
        float *sum = band.parts + place.record, weight = band.weights[place.number];
        place.field(band.parts, kTotal) += weight;
        place.for_each_vector(
            [=](auto read, auto write) { write(sum, read(sum) + weight * read(place.channels(queries))); });
      });
    }
  };

  const auto merge = [=](Panel records, Index bands, float* summary) {
    float peak = records.row(0)[width + kPeak], total = 0;
    for (Index band = 1; band < bands; ++band) peak = std::max(peak, records.row(band)[width + kPeak]);
    std::fill_n(summary, width, 0.0f);
    for (Index band = 0; band < bands; ++band) {
      const float *record = records.row(band), factor = std::exp(record[width + kPeak] - peak);
      total += factor * record[width + kTotal];
      for (Index channel = 0; channel < width; ++channel) summary[channel] += factor * record[channel];
    }
    for (Index channel = 0; channel < width; ++channel) summary[channel] /= total;
    summary[width + kPeak] = peak;
    summary[width + kTotal] = total;
  };

  const auto multiply_keys = [&](Band band) {
    for (Index row = band.top; row < band.bottom; ++row) {
      const Tokens keys = context.row_of(context.k, band, row), results = context.row_of(out, band, row);
      context.for_each_place([=](Place place) {
        place.for_each_vector([=](auto read, auto write) {
          write(place.channels(results), read(place.channels(keys)) * read(band.summaries + place.record));
        });
      });
    }
  };

  context.run(call, summarise, merge, multiply_keys);
}

void additive_backward(const Call& call) {
  const Context context(call);
  const Index width = context.head_width, channels = context.heads * width;
  const Maps out_gradient(call, "out.gradient", channels), q_gradient(call, "q.gradient", channels);
  const Maps k_gradient(call, "k.gradient", channels), logit_gradient(call, "logits.gradient", context.heads);

  const auto through_product = [&](Band band) {
    std::fill_n(band.parts, context.line_floats, 0.0f);
    for (Index row = band.top; row < band.bottom; ++row) {
      const Tokens gradients = context.row_of(out_gradient, band, row), keys = context.row_of(context.k, band, row);
      const Tokens for_keys = context.row_of(k_gradient, band, row);
      context.for_each_place([=](Place place) {
        float* sum = band.parts + place.record;
        place.for_each_vector([=](auto read, auto write) {
          const Floats gradient = read(place.channels(gradients));
          write(place.channels(for_keys), gradient * read(band.summaries + place.record));
          write(sum, read(sum) + gradient * read(place.channels(keys)));
        });
      });
    }
  };

  // Afterwards each band's parts hold the gradients of its tiles' summaries.
  const auto add_up = [=](Panel records, Index bands, float*) {
    for (Index band = 1; band < bands; ++band) add_to_token(records.row(band), width, records.row(0));
    for (Index band = 1; band < bands; ++band) std::copy_n(records.row(0), width, records.row(band));
  };

  const auto through_summaries = [&](Band band) {
    for (Index row = band.top; row < band.bottom; ++row) {
      const Tokens queries = context.row_of(context.q, band, row), for_queries = context.row_of(q_gradient, band, row);
      const Tokens for_logits = context.row_of(logit_gradient, band, row);
      context.write_weights(band, row, band.summaries);
      context.for_each_place([=](Place place) {
        const float weight = band.weights[place.number] / place.field(band.summaries, kTotal);
        Floats products{};
        place.for_each_vector([&](auto read, auto write) {
          const Floats gradient = weight * read(band.parts + place.record);
          products += gradient * (read(place.channels(queries)) - read(band.summaries + place.record));
          write(place.channels(for_queries), gradient);
        });
        place.logit(for_logits) = sum_of_lanes(products);
      });
    }
  };

  context.run(call, through_product, add_up, through_summaries);
}
