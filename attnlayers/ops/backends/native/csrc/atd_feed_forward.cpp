// ATD's convolutional perceptron: h = GELU(fc1(norm(x))); out = x + fc2(h + GELU(depthwise(h))).
//
// Here the channels are in the lanes, so the depthwise convolution reads whole, aligned vectors. A worker goes down
// its share of the rows, and keeps the latest rows of h in a ring.
#include <vector>

#include "kernels.h"
#include "modules.h"

namespace {

constexpr Index kPixelsInRegisters = 8, kPixelsAtOnce = 48;

// A weight with its outputs in the lanes: a row for each input, and then one for the bias.
Buffer transposed_weight(const Call& call, const std::string& name, Index inputs, Index outputs) {
  Buffer weight(inputs + 1, outputs);
  transpose({call.floats(name + ".weight", outputs * inputs), inputs}, outputs, inputs, weight);
  transpose({call.floats(name + ".bias", outputs), 1}, outputs, 1, weight.from(inputs));
  return weight;
}

struct FeedForward {
  explicit FeedForward(const Call& call)
      : height(call.integer("height")),
        width(call.integer("width")),
        channels(call.integer("channels")),
        hidden(call.integer("hidden")),
        side(call.integer("kernel_size")),
        reach(side / 2),
        bf16(call.bf16),
        input(call, "x", channels),
        output(call, "out", channels),
        norm(call, "feed_forward.norm", channels),
        fc1(transposed_weight(call, "feed_forward.fc1", channels, hidden)),
        depthwise(transposed_weight(call, "feed_forward.depthwise", side * side, hidden)),
        fc2(transposed_weight(call, "feed_forward.fc2", hidden, channels)) {}

  Index height, width, channels, hidden, side, reach;
  bool bf16;
  Maps input, output;
  LayerNorm norm;
  Buffer fc1, depthwise, fc2;
};

class Worker {
 public:
  explicit Worker(const FeedForward& layer)
      : layer_(layer),
        padded_width_(round_up(layer.width, kPixelsInRegisters) + 2 * layer.reach),
        ring_(layer.side * padded_width_, layer.hidden),
        narrow_(kPixelsAtOnce, layer.channels),
        wide_(kPixelsAtOnce, layer.hidden) {
    ring_.clear();  // the columns beyond the map stay zero
  }

  void run(Index sample, Index first, Index last) {
    for (Index lead = std::max<Index>(first - layer_.reach, 0); lead < last + layer_.reach; ++lead) {
      for (Index left = 0; left < layer_.width; left += kPixelsAtOnce) {
        if (lead < layer_.height) expand(sample, lead, left, std::min(kPixelsAtOnce, layer_.width - left));
      }
      for (Index left = 0; left < layer_.width; left += kPixelsAtOnce) {
        if (lead - layer_.reach >= first)
          reduce(sample, lead - layer_.reach, left, std::min(kPixelsAtOnce, layer_.width - left));
      }
    }
  }

 private:
  // The tokens of h, from this row and column of the map on.
  Panel hidden_at(Index row, Index column) const {
    return ring_.from(row % layer_.side * padded_width_ + layer_.reach + column);
  }

  void apply(Panel weight, Index inputs, Index outputs, Panel tokens, Index count, Panel out) {
    tokens_.assign(matrix_of(tokens, count, inputs), layer_.bf16);
    multiply(tokens_, weight, outputs, out, {nullptr, {weight.row(inputs), 0}});
  }

  void expand(Index sample, Index row, Index left, Index count) {
    const Tokens input = layer_.input.tokens(sample, row * layer_.width + left);
    for (Index pixel = 0; pixel < count; ++pixel) layer_.norm.apply_to_token(input.token(pixel), narrow_.row(pixel));
    apply(layer_.fc1, layer_.channels, layer_.hidden, narrow_, count, wide_);
    apply_gelu(wide_, count, layer_.hidden, hidden_at(row, left));
  }

  void reduce(Index sample, Index row, Index left, Index count) {
    for (Index channel = 0; channel < layer_.hidden; channel += kLanes) {
      for (Index pixel = 0; pixel < count; pixel += kPixelsInRegisters)
        mix(row, left + pixel, channel, wide_.from(pixel));
    }
    apply(layer_.fc2, layer_.hidden, layer_.channels, wide_, count, narrow_);
    const Index first = row * layer_.width + left;
    const Tokens input = layer_.input.tokens(sample, first), output = layer_.output.tokens(sample, first);
    for (Index pixel = 0; pixel < count; ++pixel) {
      store_sum(narrow_.row(pixel), input.token(pixel), layer_.channels, output.token(pixel));
    }
  }

  // h + GELU(depthwise(h)), for one vector of channels of a few pixels.
  void mix(Index row, Index left, Index channel, Panel out) const {
    const Index side = layer_.side, reach = layer_.reach;
    const Panel taps = layer_.depthwise.from(0, channel);
    Floats sums[kPixelsInRegisters];
    UNROLLED for (int pixel = 0; pixel < kPixelsInRegisters; ++pixel) sums[pixel] = taps(side * side, 0);
    for (Index source = std::max<Index>(row - reach, 0); source <= std::min(row + reach, layer_.height - 1); ++source) {
      const Panel line = hidden_at(source, left - reach).from(0, channel);
      for (Index across = 0; across < side; ++across) {
        const Floats tap = taps((source - row + reach) * side + across, 0);
        UNROLLED for (int pixel = 0; pixel < kPixelsInRegisters; ++pixel) sums[pixel] += tap * line(across + pixel, 0);
      }
    }
    const Panel centre = hidden_at(row, left);
    UNROLLED for (int first = 0; first < kPixelsInRegisters; first += kBundleSize) {
      const auto tails = normal_tail(Bundle<kBundleSize>::of([&](int part) { return sums[first + part]; }));
      UNROLLED for (int part = 0; part < kBundleSize; ++part) {
        out(first + part, channel) = centre(first + part, channel) + gelu(sums[first + part], tails[part]);
      }
    }
  }

  const FeedForward& layer_;
  const Index padded_width_;
  Buffer ring_, narrow_, wide_;  // each has a row for each pixel
  Factor tokens_;
};

}  // namespace

void atd_feed_forward(const Call& call) {
  const FeedForward layer(call);
  for_each_team(call, [&](Team& team) {
    team.share(layer.height, [&](Share rows) { Worker(layer).run(rows.sample, rows.first, rows.last); });
  });
}
