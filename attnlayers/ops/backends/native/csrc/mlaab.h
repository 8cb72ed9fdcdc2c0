// What the forward and backward passes of the additive MLAAB share:
//
//   middle = x + reduce(shift(GELU(expand(shift(norm1(x))))))
//   query, key = linear maps of norm2(middle)
//   summary = the sum of the queries over each head's tile, weighted by a softmax
//   out = middle + proj(query / |query| + transform(key summary))
//
// A map is cut into strips of whole rows, and each strip is a panel. Rows are padded to whole vectors. The padding
// holds finite values in the forward pass and zero gradients in the backward pass, so it never reaches a result.
#pragma once

#include <vector>

#include "modules.h"

struct Strips {
  explicit Strips(const Call& call);

  Index rows_of(Index strip) const { return std::min(rows, height - strip * rows); }
  Index pixels_of(Index strip) const { return rows_of(strip) * padded_width; }

  // The lanes of the vector at this column that are not padding.
  Integers inside(Index column) const { return first_lanes(width - column); }

  void load(const Maps& maps, Index sample, Index strip, Index channels, Panel panel) const;
  void store(Panel panel, Index channels, const Maps& maps, Index sample, Index strip) const;

  Upcoming upcoming(const Maps& maps, Index sample, Index strip) const {
    if (strip >= count) return {};
    return {maps.tokens(sample, strip * rows * width).data, rows_of(strip) * width * maps.token_step};
  }

  Index height, width, padded_width;
  Index rows, pixels;  // of a whole strip
  Index count;
};

// One map in strips. With fewer slots than strips it is a ring, which holds the latest ones.
struct StripMap {
  Panel first;
  Index strip_step = 0, slots = 0;

  Panel strip(Index number) const { return {first.data + number % slots * strip_step, first.stride}; }
  StripMap from(Index channel) const { return {first.from(channel), strip_step, slots}; }

  Upcoming upcoming(Index number, Index channels) const {
    return number < slots ? Upcoming{strip(number).data, channels * first.stride} : Upcoming{};
  }

  // The panel that starts at this row of the image.
  Panel image_row(const Strips& strips, Index row) const {
    return strip(row / strips.rows).from(0, row % strips.rows * strips.padded_width);
  }
};

struct StripBuffer : StripMap {
  StripBuffer() = default;
  StripBuffer(const Strips& strips, Index channels, Index strip_count) : memory(channels * strip_count, strips.pixels) {
    first = memory;
    strip_step = channels * memory.stride;
    slots = strip_count;
  }

  Buffer memory;
};

enum class Direction { kForward = 1, kBackward = -1 };

// One strip of ops.shift_channels of a map, or of its transpose. Padding becomes zero.
void shift(const Strips& strips, const StripBuffer& source, Index strip, Index channels, Direction direction,
           Panel out);

struct Head {
  Index first_channel;
  Index tile_height, tile_width;
  Index first_line;  // of its summaries
  Factor transform;
};

// Replaces each value in a row of the image by the sum over the columns of its tile. Padding becomes zero.
void sum_across_tiles(const Strips& strips, const Head& head, float* line);

// What a sample keeps between the stages of the forward pass. Training keeps the last three too.
struct Kept {
  StripMap middle, query, weights, key, shifted_input, shifted_hidden;
  Panel summaries;  // for each head and row of tiles, a line for each channel. It repeats across each tile.
};

struct Mlaab {
  explicit Mlaab(const Call& call);

  Kept kept(Index sample) const;

  // The lines that hold a head's summary for this row of the image.
  Panel summary(Panel summaries, const Head& head, Index row) const {
    return summaries.from(head.first_line + row / head.tile_height * head_width);
  }

  // out = values times the summary, for one head's channels of one strip.
  void times_summary(Panel values, Panel summaries, const Head& head, Index strip, Panel out) const;

  // One head's channels before the projection. `context` receives key times summary.
  void head_output(const Kept& maps, Panel keys, const Head& head, Index strip, Panel context, Panel out) const;

  const Call& call;
  Strips strips;
  Index channels, hidden, head_width = 0;
  bool training;
  Maps input;
  LayerNorm norm1, norm2;
  Linear expand, reduce, query, key, proj;
  std::vector<Head> heads;  // none for the block without attention
  const float *pool = nullptr, *transform_bias = nullptr;
  float logit_scale = 0;

 private:
  float *maps_, *summaries_;
  Index map_stride_, map_channels_, summary_lines_ = 0;
};
