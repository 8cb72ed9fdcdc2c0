#include "mlaab.h"

#include <stdexcept>

Mlaab::Mlaab(const Call& arguments)
    : call(arguments),
      strips(call),
      channels(call.integer("channels")),
      hidden(call.integer("hidden")),
      shifts(call.integer("shifts") != 0),
      reduces(call.integer("reduces") != 0),
      is_block(call.integer("is_block") != 0),
      training(call.integer("training") != 0),
      outputs(hidden && !reduces ? hidden : channels),
      widest(std::max(channels, hidden)),
      input(call, "x", channels),
      kept_channels_(call.integer("kept_channels")) {
  if (is_block) norm1 = LayerNorm(call, "norm1", channels);
  if (hidden) expand = Linear(call, "fem.expand.mix", channels, hidden, call.bf16);
  if (reduces) reduce = Linear(call, "fem.reduce.mix", hidden, channels, call.bf16);
  if (call.integer("heads") > 0) read_heads(call.integer("heads"));
  kept_floats_ = strips.count * kept_channels_ * strips.length + line_floats * (head_width + kSoftmaxLines);
  kept_ = call.floats("kept", call.integer("batch") * kept_floats_);
}

void Mlaab::read_heads(Index count) {
  head_width = channels / count;
  if (is_block) norm2 = LayerNorm(call, "norm2", channels);
  query = Linear(call, "attention.heads.query", channels, channels, call.bf16);
  key = Linear(call, "attention.heads.key", channels, channels, call.bf16);
  proj = Linear(call, "attention.proj", channels, channels, call.bf16);
  pool = call.floats("attention.heads.pool", channels);
  transform_bias = call.floats("attention.heads.transform_bias", channels);
  logit_scale = call.real("logit_scale");

  const float* transforms = call.floats("attention.heads.transform", channels * head_width);
  const Index* sides = call.integers("tile_sides", 2 * count);
  for (Index number = 0; number < count; ++number) {
    const HeadTiles tiles(strips, number, sides[2 * number], sides[2 * number + 1], line_floats);
    const Matrix transform = {transforms + number * head_width * head_width, head_width, head_width, head_width, 1};
    heads.push_back({number * head_width, tiles, Factor(transform, false)});
    line_floats += tiles.rows * tiles.stride;
  }
}

Kept Mlaab::kept(Index sample) const {
  float* const memory = kept_ + sample * kept_floats_;
  const Index strip_step = kept_channels_ * strips.length;
  Index used = 0;
  const auto take = [&](bool is_needed, Index map_channels) {
    if (!is_needed) return StripMap{};
    used += map_channels;
    if (used > kept_channels_) throw std::invalid_argument("kept_channels is too small");
    return StripMap{{memory + (used - map_channels) * strips.length, strips.length}, strip_step, strips.count};
  };
  const bool attends = !heads.empty();
  return {take(attends && is_block, channels), take(attends, channels),
          take(training && attends, channels), take(training && shifts, channels),
          take(training && reduces, hidden),   {memory + strips.count * strip_step, head_width + kSoftmaxLines}};
}

void Mlaab::load_attention_input(const Kept& maps, Index sample, Index strip, Panel out) const {
  if (is_block) {
    norm2.apply(maps.middle.strip(strip), strips.pixels_of(strip), out);
  } else {
    strips.load(input, sample, strip, channels, out);
  }
}

void Mlaab::write_logits(const Head& head, Panel queries, Index pixels, Panel logits) const {
  const float *own = pool + head.first_channel, scale = logit_scale * kLog2OfE;
  for_each_bundle_of(pixels, [=](Index pixel, auto count) {
    constexpr int kCount = decltype(count)::value;
    const auto sums = sum_channels<kCount>(
        head_width, [=](Index channel, int part) { return own[channel] * queries(channel, pixel + part * kLanes); });
    UNROLLED for (int part = 0; part < kCount; ++part) logits(0, pixel + part * kLanes) = scale * sums[part];
  });
}

void Mlaab::times_summary(Panel values, TileLines summaries, const Head& head, Index strip, Panel out) const {
  strips.for_each_row(strip, [&](RowPart part) {
    const Panel lines = summaries.of(head.tiles, part.row);
    for (Index channel = 0; channel < head_width; ++channel) {
      const Panel factors = values.from(channel), summary = lines.from(channel), target = out.from(channel);
      part.for_each_vector(head.tiles.column_step, [=](Index place, Index column, Integers mask) {
        const Floats product = keep(factors(0, place) * summary(0, column), mask);
        target(0, place) = place < part.first_place ? target(0, place) + product : product;  // it has an earlier row
      });
    }
  });
}

void Mlaab::head_output(const Kept& maps, Panel keys, const Head& head, Index strip, Panel context, Panel out) const {
  const Index pixels = strips.pixels_of(strip);
  scale_to_length(maps.query.strip(strip).from(head.first_channel), head_width, pixels, 1, out);
  times_summary(keys, maps.summaries, head, strip, context);
  multiply(head.transform, context, pixels, out, {transform_bias + head.first_channel, out});
}
