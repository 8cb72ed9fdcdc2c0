// What the forward and backward passes of MLAAN's layers share. The whole additive MLAAB is:
//
//   middle = x + reduce(shift(GELU(expand(shift(norm1(x))))))
//   query, key = linear maps of norm2(middle)
//   summary = the sum of the queries over each head's tile, weighted by a softmax
//   out = middle + proj(query / |query| + transform(key summary))
//
// The other layers leave out some steps. Without the norms and residuals, the first line is a FEM, and the other
// three are an EAA or an additive MLAW. A ShiftConv ends after `expand`, and a linear map has no shift either.
#pragma once

#include "modules.h"
#include "tile_sums.h"

struct Head {
  Index first_channel;
  HeadTiles tiles;
  Factor transform;
};

// A row of tiles has a line for each channel of the summary, and then these. A logit's weight in the softmax is
// 2^(logit - peak) / total.
enum SoftmaxLine { kPeak, kTotal, kScratch, kSoftmaxLines };

// What a sample keeps between the stages of the forward pass. Training keeps the last three maps too.
struct Kept {
  StripMap middle, query, key, shifted_input, shifted_hidden;
  TileLines summaries;
};

struct Mlaab {
  explicit Mlaab(const Call& call);

  Kept kept(Index sample) const;

  // What the queries and keys of one strip are made from.
  void load_attention_input(const Kept& maps, Index sample, Index strip, Panel out) const;

  // One head's logits, to base 2, from that head's queries.
  void write_logits(const Head& head, Panel queries, Index pixels, Panel logits) const;

  // out = values times the summary, for one head's channels of one strip.
  void times_summary(Panel values, TileLines summaries, const Head& head, Index strip, Panel out) const;

  // One head's channels before the projection. `context` receives key times summary.
  void head_output(const Kept& maps, Panel keys, const Head& head, Index strip, Panel context, Panel out) const;

  const Call& call;
  const Strips strips;
  const Index channels, hidden;  // `hidden` counts the outputs of `expand`, and is 0 without that step
  const bool shifts, reduces;
  const bool is_block;  // whether it has the norms and residuals
  const bool training;
  const Index outputs, widest;  // the channels of the result, and of any step
  const Maps input;
  LayerNorm norm1, norm2;
  Linear expand, reduce, query, key, proj;
  std::vector<Head> heads;
  Index head_width = 0;
  Index line_floats = 0;  // of one line for each row of tiles of each head
  const float *pool = nullptr, *transform_bias = nullptr;
  float logit_scale = 0;

 private:
  void read_heads(Index count);

  float* kept_;
  Index kept_channels_, kept_floats_;  // for each sample
};
