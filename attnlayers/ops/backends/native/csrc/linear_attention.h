// What the kernels of ops.linear_attention share. In each head:
//
//   scores = keys x
//   logits = scores - the logarithm of each slot's sum of exp(scores) over the pixels
//   shares = exp(logits), and weights = the softmax of the logits over the slots
//   out = weights^T values
//
// A kernel runs in stages over tiles of pixels. Between two stages lies a sum over all tiles of each map.
#pragma once

#include "call.h"

// Consecutive pixels of one map, which is one head of one sample.
struct Tile {
  Index sample, head, first_pixel, pixels;
  Index number;  // among the tiles of its team
};

struct LinearAttention {
  explicit LinearAttention(const Call& arguments)
      : call(arguments),
        batch(call.integer("batch")),
        pixels(call.integer("pixels")),
        heads(call.integer("heads")),
        width(call.integer("head_width")),
        slots(call.integer("slots")),
        tile_pixels(call.integer("tile_pixels")),
        tiles_in_map(divide_up(pixels, tile_pixels)),
        token_floats(batch * pixels * heads * width),
        memory_floats(heads * slots * width),
        x(tokens("x")),
        keys(memory("keys")),
        values(memory("values")),
        mask(call.has("mask") ? call.flags("mask", batch * pixels) : nullptr),
        scores_(call.floats("scores", batch * heads * tiles_in_map * slots * tile_pixels)),
        normalisers_(call.floats("normalisers", batch * heads * 2 * slots)) {}

  // An argument that has the shape of x, or that of the keys.
  float* tokens(const std::string& name) const { return call.floats(name, token_floats); }
  float* memory(const std::string& name) const { return call.floats(name, memory_floats); }

  Index tiles_of(const Team& team) const { return team.samples * heads * tiles_in_map; }

  Tile tile(const Team& team, Index number) const {
    const Index map = number / tiles_in_map, first = number % tiles_in_map * tile_pixels;
    return {team.first_sample + map / heads, map % heads, first, std::min(tile_pixels, pixels - first), number};
  }

  // They are to base 2.
  Panel scores(Tile tile) const {
    const Index map = tile.sample * heads + tile.head;
    return {scores_ + (map * tiles_in_map * tile_pixels + tile.first_pixel) * slots, tile_pixels};
  }

  // For each slot of the tile's map: the largest score, and log2 of the sum of 2^(score - peak). Adding the two would
  // lose bits.
  float* peaks(Tile tile) const { return normalisers_ + (tile.sample * heads + tile.head) * 2 * slots; }
  float* log_totals(Tile tile) const { return peaks(tile) + slots; }

  // The lanes whose pixels count in the sums over the pixels: those that are neither padding nor masked.
  Integers counted(Tile tile, Index pixel) const {
    Integers lanes = first_lanes(tile.pixels - pixel);
    for (int lane = 0; mask && lane < std::min<Index>(kLanes, tile.pixels - pixel); ++lane) {
      if (!mask[tile.sample * pixels + tile.first_pixel + pixel + lane]) lanes[lane] = 0;
    }
    return lanes;
  }

  const Call& call;
  const Index batch, pixels, heads, width, slots, tile_pixels, tiles_in_map;
  const Index token_floats, memory_floats;  // the sizes of x and of the keys
  float* const x;
  const float *keys, *values;
  const bool* mask;

 private:
  float *scores_, *normalisers_;
};

// The largest value in each lane of the rows' first vectors.
inline Floats peak_of(Panel panel, Index rows) {
  Floats even = panel(0, 0), odd = panel(rows - 1, 0);
  for (Index row = 0; row + 1 < rows; row += 2) {
    even = maximum(even, panel(row, 0));
    odd = maximum(odd, panel(row + 1, 0));
  }
  return maximum(even, odd);
}

// One worker's memory, and the steps that it takes on its current tile. All panels have a row for each slot.
class TileWorker {
 public:
  // A memory, and how much of each of its slots each pixel takes.
  struct Reading {
    const float* memory;
    Panel amounts;
  };

  explicit TileWorker(const LinearAttention& layer)
      : first(layer.slots, layer.tile_pixels),
        second(layer.slots, layer.tile_pixels),
        key_gradient(layer.heads * layer.slots, layer.width),
        value_gradient(layer.heads * layer.slots, layer.width),
        layer_(layer),
        logits_(layer.slots, layer.tile_pixels),
        channels_(layer.width, layer.tile_pixels),
        tokens_(layer.tile_pixels, layer.width) {
    key_gradient.clear();
    value_gradient.clear();
  }

  // This tile's part of an array that has a row for each slot of each of the team's tiles.
  Panel own(Panel all) const { return all.from(tile.number * layer_.slots); }

  // out = memory maps + addend.
  void compare(const float* memory, float* maps, Panel out, Panel addend = {}) const {
    load_tokens(tokens(maps), tile.pixels, layer_.width, channels_);
    multiply(Factor(matrix(memory), false), channels_, tile.pixels, out, {nullptr, addend},
             from_pixel(maps, tile.first_pixel + tile.pixels));
  }

  // maps = the sum of memory^T amounts. A null memory is left out.
  void retrieve(std::initializer_list<Reading> readings, float* maps) const {
    Addends so_far;
    for (const auto& [memory, amounts] : readings) {
      if (!memory) continue;
      multiply(Factor(matrix(memory).transposed(), false), amounts, tile.pixels, channels_, so_far,
               from_pixel(maps, tile.first_pixel));
      so_far.panel = channels_;
    }
    store_tokens(channels_, tile.pixels, layer_.width, tokens(maps));
  }

  // gradient += amounts maps^T.
  void add_to_gradient(Panel amounts, float* maps, Panel gradient) const {
    copy_tokens(tokens(maps), tile.pixels, layer_.width, tokens_);
    const Factor left(matrix_of(amounts, layer_.slots, tile.pixels), false);
    multiply_add(left, tokens_, layer_.width, gradient.from(tile.head * layer_.slots));
  }

  // Sets out(slot, pixel) to value(slot, pixel) throughout the tile.
  template <class Value>
  void fill(Panel out, Value value) const {
    for (Index slot = 0, slots = layer_.slots, pixels = tile.pixels; slot < slots; ++slot) {
      for (Index pixel = 0; pixel < pixels; pixel += kLanes) out(slot, pixel) = value(slot, pixel);
    }
  }

  // Subtracts from each pixel's values their weighted mean. Times the weights, that is the softmax's derivative.
  void centre(Panel weights, Panel values) const {
    for (Index pixel = 0, slots = layer_.slots; pixel < tile.pixels; pixel += kLanes) {
      const Floats mean = sum_of(slots, [=](Index slot) { return weights(slot, pixel) * values(slot, pixel); });
      for (Index slot = 0; slot < slots; ++slot) values(slot, pixel) -= mean;
    }
  }

  // Each of these two results is valid until the next call of either.
  Panel weights() const {
    const Panel logits = write_logits();
    for (Index pixel = 0, slots = layer_.slots; pixel < tile.pixels; pixel += kLanes) {
      const Panel column = logits.from(0, pixel);
      const Floats factor = 1.0f / exponentiate(column, slots, peak_of(column, slots));
      for (Index slot = 0; slot < slots; ++slot) column(slot, 0) *= factor;
    }
    return logits;
  }

  Panel shares() const {
    const Panel logits = write_logits();
    for (Index pixel = 0, slots = layer_.slots; pixel < tile.pixels; pixel += kLanes) {
      const Panel column = logits.from(0, pixel);
      const Integers counted = layer_.counted(tile, pixel);
      exponentiate(column, slots, Floats{});
      for (Index slot = 0; slot < slots; ++slot) column(slot, 0) = keep(column(slot, 0), counted);
    }
    return logits;
  }

  Tile tile = {};
  Buffer first, second;                 // scratch
  Buffer key_gradient, value_gradient;  // over this worker's tiles, for each head

 private:
  Tokens tokens(float* maps) const {
    const Index channels = layer_.heads * layer_.width, pixel = tile.sample * layer_.pixels + tile.first_pixel;
    return {maps + pixel * channels + tile.head * layer_.width, channels};
  }

  // A tile's worth of this sample's tokens, for a product to fetch while it computes.
  Upcoming from_pixel(const float* maps, Index first) const {
    if (layer_.heads > 1) return {};  // most of that memory would be the other heads'
    return {maps + (tile.sample * layer_.pixels + first) * layer_.width,
            std::min(tile.pixels, layer_.pixels - first) * layer_.width};
  }

  Matrix matrix(const float* memory) const {
    return {memory + tile.head * layer_.slots * layer_.width, layer_.slots, layer_.width, layer_.width, 1};
  }

  // They are to base 2.
  Panel write_logits() const {
    const Panel scores = layer_.scores(tile);
    const float *peaks = layer_.peaks(tile), *log_totals = layer_.log_totals(tile);
    fill(logits_, [=](Index slot, Index pixel) { return scores(slot, pixel) - peaks[slot] - log_totals[slot]; });
    return logits_;
  }

  const LinearAttention& layer_;
  Buffer logits_, channels_, tokens_;
};
