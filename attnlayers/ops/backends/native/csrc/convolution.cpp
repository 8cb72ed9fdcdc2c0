// A 3x3 convolution with zero padding: out = GELU(convolve(norm(x))), where the norm and the GELU are optional.
//
// It is Winograd's F(4x4, 3x3), from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". A 6x6 patch
// and the filter are transformed so that 36 products give a 4x4 tile of the output, where the direct way takes 144.
// The transforms magnify rounding errors, so the products are always float32. Here the channels are in the lanes.
#include <cmath>
#include <optional>
#include <vector>

#include "kernels.h"
#include "modules.h"

namespace {

constexpr int kTileSide = 4, kPatchSide = 6, kPoints = kPatchSide * kPatchSide;
constexpr Index kTilesAtOnce = 24;

// The three transforms along one axis interpolate at 0, at plus and minus these two points, and at infinity. The
// paper's points, 1 and 2, give larger rounding errors.
constexpr float kNear = 0.625f, kFar = 1.5f;
constexpr float kNearSquared = kNear * kNear, kFarSquared = kFar * kFar;

struct FilterTransform {
  static constexpr int kInputs = 3, kOutputs = kPatchSide;
  static void apply(const Floats* taps, Floats* out) {
    constexpr float kNearDivisor = 2 * kNearSquared * (kNearSquared - kFarSquared);
    constexpr float kFarDivisor = 2 * kFarSquared * (kFarSquared - kNearSquared);
    const Floats near_even = taps[0] + kNearSquared * taps[2], far_even = taps[0] + kFarSquared * taps[2];
    out[0] = taps[0] / (kNearSquared * kFarSquared);
    out[1] = (near_even + kNear * taps[1]) / kNearDivisor;
    out[2] = (near_even - kNear * taps[1]) / kNearDivisor;
    out[3] = (far_even + kFar * taps[1]) / kFarDivisor;
    out[4] = (far_even - kFar * taps[1]) / kFarDivisor;
    out[5] = taps[2];
  }
};

struct PatchTransform {
  static constexpr int kInputs = kPatchSide, kOutputs = kPatchSide;
  static void apply(const Floats* pixels, Floats* out) {
    constexpr float kProduct = kNearSquared * kFarSquared, kSum = kNearSquared + kFarSquared;
    const Floats near_even = pixels[4] - kFarSquared * pixels[2], near_odd = pixels[3] - kFarSquared * pixels[1];
    const Floats far_even = pixels[4] - kNearSquared * pixels[2], far_odd = pixels[3] - kNearSquared * pixels[1];
    out[0] = pixels[4] - kSum * pixels[2] + kProduct * pixels[0];
    out[1] = near_even + kNear * near_odd;
    out[2] = near_even - kNear * near_odd;
    out[3] = far_even + kFar * far_odd;
    out[4] = far_even - kFar * far_odd;
    out[5] = pixels[5] - kSum * pixels[3] + kProduct * pixels[1];
  }
};

struct TileTransform {
  static constexpr int kInputs = kPatchSide, kOutputs = kTileSide;
  static void apply(const Floats* points, Floats* out) {
    const Floats near_even = points[1] + points[2], near_odd = points[1] - points[2];
    const Floats far_even = points[3] + points[4], far_odd = points[3] - points[4];
    out[0] = points[0] + near_even + far_even;
    out[1] = kNear * near_odd + kFar * far_odd;
    out[2] = kNearSquared * near_even + kFarSquared * far_even;
    out[3] = points[5] + kNear * kNearSquared * near_odd + kFar * kFarSquared * far_odd;
  }
};

// Applies a transform along both axes of a square. read(place) and write(place, value) count its places row by row.
template <class Transform, class Read, class Write>
inline void transform_square(Read read, Write write) {
  constexpr int kInputs = Transform::kInputs, kOutputs = Transform::kOutputs;
  Floats halfway[kInputs][kOutputs], line[kInputs], result[kOutputs];
  UNROLLED for (int column = 0; column < kInputs; ++column) {
    UNROLLED for (int row = 0; row < kInputs; ++row) line[row] = read(row * kInputs + column);
    Transform::apply(line, halfway[column]);
  }
  UNROLLED for (int row = 0; row < kOutputs; ++row) {
    UNROLLED for (int column = 0; column < kInputs; ++column) line[column] = halfway[column][row];
    Transform::apply(line, result);
    UNROLLED for (int column = 0; column < kOutputs; ++column) write(row * kOutputs + column, result[column]);
  }
}

struct Convolution {
  explicit Convolution(const Call& call)
      : height(call.integer("height")),
        width(call.integer("width")),
        inputs(call.integer("inputs")),
        outputs(call.integer("outputs")),
        with_gelu(call.integer("gelu") != 0),
        input(call, "x", inputs),
        output(call, "out", outputs),
        bias(call.floats("bias", outputs)),
        taps(9 * inputs, outputs),
        filters(kPoints * inputs, outputs) {
    if (call.has("norm.weight")) norm.emplace(call, "norm", inputs);
    transpose({call.floats("weight", outputs * inputs * 9), 9 * inputs}, outputs, 9 * inputs, taps);
    for (Index channel = 0; channel < inputs; ++channel) {
      for (Index column = 0; column < outputs; column += kLanes) {
        transform_square<FilterTransform>(
            [&](int tap) { return load(taps.row(9 * channel + tap) + column); },
            [&](int point, Floats value) { filters(point * inputs + channel, column) = value; });
      }
    }
  }

  struct Tile {
    Index sample, top, left;
  };

  Index tiles_per_sample() const { return divide_up(height, kTileSide) * divide_up(width, kTileSide); }

  Tile tile(Index number) const {
    const Index across = divide_up(width, kTileSide), within = number % tiles_per_sample();
    return {number / tiles_per_sample(), within / across * kTileSide, within % across * kTileSide};
  }

  Index height, width, inputs, outputs;
  bool with_gelu;
  Maps input, output;
  const float* bias;
  std::optional<LayerNorm> norm;
  Buffer taps;     // for each input channel, a row for each of its nine taps
  Buffer filters;  // for each point, a row for each input channel
};

class Worker {
 public:
  explicit Worker(const Convolution& convolution)
      : convolution_(convolution),
        patch_(kPoints, convolution.inputs),
        tile_(kTileSide * kTileSide, convolution.outputs),
        points_(kTilesAtOnce * kPoints, convolution.inputs),
        products_(kTilesAtOnce * kPoints, convolution.outputs) {}

  void run(Index first, Index count) {
    const Index inputs = convolution_.inputs;
    for (Index number = 0; number < count; ++number) {
      load_patch(convolution_.tile(first + number));
      const Panel patch = patch_, points = {points_.row(number), kTilesAtOnce * points_.stride};
      for (Index channel = 0; channel < inputs; channel += kLanes) {
        transform_square<PatchTransform>([=](int place) { return load(patch.row(place) + channel); },
                                         [=](int point, Floats value) { points(point, channel) = value; });
      }
    }
    for (int point = 0; point < kPoints; ++point) {
      const Factor tiles(matrix_of(points_.from(point * kTilesAtOnce), count, inputs), false);
      const Panel products = {products_.row(point), kPoints * products_.stride};
      multiply(tiles, convolution_.filters.from(point * inputs), convolution_.outputs, products);
    }
    for (Index number = 0; number < count; ++number) {
      const Panel products = products_.from(number * kPoints), tile = tile_;
      for (Index channel = 0; channel < convolution_.outputs; channel += kLanes) {
        const Floats bias = load_at_most(convolution_.bias + channel, convolution_.outputs - channel);
        transform_square<TileTransform>([=](int point) { return load(products.row(point) + channel); },
                                        [=](int place, Floats value) { tile(place, channel) = value + bias; });
      }
      if (!is_finite(tile)) convolve_directly(convolution_.tile(first + number));
      if (convolution_.with_gelu) apply_gelu(tile, kTileSide * kTileSide, convolution_.outputs, tile);
      store_tile(convolution_.tile(first + number));
    }
  }

 private:
  // A value of the patch that is not finite spoils every channel, so the first one tells.
  static bool is_finite(Panel tile) {
    float sum = 0;
    for (int place = 0; place < kTileSide * kTileSide; ++place) sum += tile.row(place)[0];
    return std::isfinite(sum);
  }

  // The transforms would spread a NaN or an infinity over the whole tile. This keeps it to the pixels that see it.
  void convolve_directly(Convolution::Tile tile) const {
    load_patch(tile);
    for (Index channel = 0; channel < convolution_.outputs; channel += kLanes) {
      Floats sums[kTileSide * kTileSide];
      for (Floats& sum : sums) sum = load_at_most(convolution_.bias + channel, convolution_.outputs - channel);
      for (Index row = 0; row < 9 * convolution_.inputs; ++row) {
        const Index input = row / 9, offset = row % 9 / 3 * kPatchSide + row % 3;
        const Floats weights = load(convolution_.taps.row(row) + channel);
        UNROLLED for (int place = 0; place < kTileSide * kTileSide; ++place) {
          sums[place] += weights * patch_.row(offset + place / kTileSide * kPatchSide + place % kTileSide)[input];
        }
      }
      for (int place = 0; place < kTileSide * kTileSide; ++place) tile_(place, channel) = sums[place];
    }
  }

  void load_patch(Convolution::Tile tile) const {
    const Index channels = convolution_.inputs;
    for (int place = 0; place < kPoints; ++place) {
      const Index row = tile.top - 1 + place / kPatchSide, column = tile.left - 1 + place % kPatchSide;
      float* target = patch_.row(place);
      if (row < 0 || row >= convolution_.height || column < 0 || column >= convolution_.width) {
        std::fill_n(target, round_up(channels, kLanes), 0.0f);
        continue;
      }
      const float* token = convolution_.input.tokens(tile.sample).token(row * convolution_.width + column);
      if (convolution_.norm) {
        convolution_.norm->apply_to_token(token, target);
        continue;
      }
      for (Index channel = 0; channel < channels; channel += kLanes) {
        store(target + channel, load_at_most(token + channel, channels - channel));
      }
    }
  }

  void store_tile(Convolution::Tile tile) const {
    const Index channels = convolution_.outputs;
    for (int place = 0; place < kTileSide * kTileSide; ++place) {
      const Index row = tile.top + place / kTileSide, column = tile.left + place % kTileSide;
      if (row >= convolution_.height || column >= convolution_.width) continue;
      float* token = convolution_.output.tokens(tile.sample).token(row * convolution_.width + column);
      for (Index channel = 0; channel < channels; channel += kLanes) {
        store_at_most(token + channel, tile_(place, channel), channels - channel);
      }
    }
  }

  const Convolution& convolution_;
  Buffer patch_, tile_;
  Buffer points_;    // for each point, a row for each tile
  Buffer products_;  // for each tile, a row for each point
};

}  // namespace

void convolution(const Call& call) {
  const Convolution layer(call);
  const Index tiles = call.integer("batch") * layer.tiles_per_sample();
  Tasks tasks(call, divide_up(tiles, kTilesAtOnce));
  call.run([&](int) {
    Worker worker(layer);
    for (Index task; tasks.take(task);)
      worker.run(task * kTilesAtOnce, std::min(kTilesAtOnce, tiles - task * kTilesAtOnce));
  });
}
