#include "mlaab.h"

Strips::Strips(const Call& call)
    : height(call.integer("height")),
      width(call.integer("width")),
      padded_width(call.integer("padded_width")),
      rows(call.integer("strip_rows")),
      pixels(rows * padded_width),
      count(divide_up(height, rows)) {}

void Strips::load(const Maps& maps, Index sample, Index strip, Index channels, Panel panel) const {
  for (Index row = 0; row < rows_of(strip); ++row) {
    const Panel target = panel.from(0, row * padded_width);
    load_tokens(maps.tokens(sample, (strip * rows + row) * width), width, channels, target);
    for (Index column = round_up(width, kLanes); column < padded_width; column += kLanes) {
      for (Index channel = 0; channel < channels; ++channel) target(channel, column) = Floats{};
    }
  }
}

void Strips::store(Panel panel, Index channels, const Maps& maps, Index sample, Index strip) const {
  for (Index row = 0; row < rows_of(strip); ++row) {
    store_tokens(panel.from(0, row * padded_width), width, channels, maps.tokens(sample, (strip * rows + row) * width));
  }
}

void shift(const Strips& strips, const StripBuffer& source, Index strip, Index channels, Direction direction,
           Panel out) {
  struct Offset {
    int down, across;
  };
  // Where each group of channels comes from: the groups move left, right, up and down, and the last one stays.
  constexpr Offset kSources[] = {{0, 1}, {0, -1}, {1, 0}, {-1, 0}, {0, 0}};
  const Index group_size = channels / 5;
  const std::int32_t width = std::int32_t(strips.width);
  for (Index row = 0; row < strips.rows_of(strip); ++row) {
    const Panel target = out.from(0, row * strips.padded_width);
    for (int group = 0; group < 5; ++group) {
      const Index first = group * group_size, last = group == 4 ? channels : first + group_size;
      const int across = kSources[group].across * int(direction);
      const Index source_row = strip * strips.rows + row + kSources[group].down * int(direction);
      const bool row_exists = source_row >= 0 && source_row < strips.height;
      const Panel moved = row_exists ? source.image_row(strips, source_row).from(0, across) : Panel{};
      // Copy whole rows, and then clear the few values that came from beyond the map.
      const Index first_valid = across < 0, last_valid = row_exists ? width - (across > 0) : 0;
      for (Index channel = first; channel < last; ++channel) {
        Index column = 0;
        for (; column + kLanes <= last_valid; column += kLanes) target(channel, column) = moved(channel, column);
        for (; column < strips.padded_width; column += kLanes) {
          const bool any = column < last_valid;
          target(channel, column) = any ? keep(moved(channel, column), first_lanes(last_valid - column)) : Floats{};
        }
        if (first_valid) target.row(channel)[0] = 0;
      }
    }
  }
}

void sum_across_tiles(const Strips& strips, const Head& head, float* line) {
  for (Index left = 0; head.tile_width > 1 && left < strips.width; left += head.tile_width) {
    const Index count = std::min(head.tile_width, strips.width - left);
    Floats sums{};
    for (Index done = 0; done < count; done += kLanes) sums += load_at_most(line + left + done, count - done);
    const Floats total = broadcast(sum_of_lanes(sums));
    for (Index done = 0; done < count; done += kLanes) store_at_most(line + left + done, total, count - done);
  }
  std::fill(line + strips.width, line + strips.padded_width, 0.0f);
}

Mlaab::Mlaab(const Call& arguments)
    : call(arguments),
      strips(call),
      channels(call.integer("channels")),
      hidden(call.integer("hidden")),
      training(call.integer("training") != 0),
      input(call, "x", channels),
      norm1(call, "norm1", channels),
      expand(call, "fem.expand.mix", channels, hidden, call.bf16),
      reduce(call, "fem.reduce.mix", hidden, channels, call.bf16),
      map_stride_(call.integer("map_stride")),
      map_channels_(call.integer("map_channels")) {
  maps_ = call.floats("maps", call.integer("batch") * strips.count * map_channels_ * map_stride_);
  const Index head_count = call.integer("heads");
  if (head_count == 0) return;
  head_width = channels / head_count;
  norm2 = LayerNorm(call, "norm2", channels);
  query = Linear(call, "attention.heads.query", channels, channels, call.bf16);
  key = Linear(call, "attention.heads.key", channels, channels, call.bf16);
  proj = Linear(call, "attention.proj", channels, channels, call.bf16);
  pool = call.floats("attention.heads.pool", channels);
  transform_bias = call.floats("attention.heads.transform_bias", channels);
  logit_scale = 1 / std::sqrt(float(head_width));

  const float* transforms = call.floats("attention.heads.transform", channels * head_width);
  const Index row_heads = call.integer("row_heads"), column_heads = call.integer("column_heads");
  const Index window = call.integer("window");
  for (Index number = 0; number < head_count; ++number) {
    const bool in_rows = number < row_heads, in_columns = !in_rows && number < row_heads + column_heads;
    const Index tile_height = in_rows ? 1 : in_columns ? strips.height : window;
    const Index tile_width = in_rows ? strips.width : in_columns ? 1 : window;
    const Matrix transform = {transforms + number * head_width * head_width, head_width, head_width, head_width, 1};
    heads.push_back({number * head_width, tile_height, tile_width, summary_lines_, Factor(transform, false)});
    summary_lines_ += divide_up(strips.height, tile_height) * head_width;
  }
  summaries_ = call.floats("summaries", call.integer("batch") * summary_lines_ * strips.padded_width);
}

Kept Mlaab::kept(Index sample) const {
  const Index strip_step = map_channels_ * map_stride_;
  Index used = 0;
  const auto take = [&](Index map_channels) {
    const Panel first = {maps_ + sample * strips.count * strip_step + used * map_stride_, map_stride_};
    used += map_channels;
    return StripMap{first, strip_step, strips.count};
  };
  Kept maps;
  if (!heads.empty()) {
    maps.middle = take(channels);
    maps.query = take(channels);
    maps.weights = take(heads.size());
    maps.summaries = {summaries_ + sample * summary_lines_ * strips.padded_width, strips.padded_width};
    if (training) maps.key = take(channels);
  }
  if (training) {
    maps.shifted_input = take(channels);
    maps.shifted_hidden = take(hidden);
  }
  return maps;
}

void Mlaab::times_summary(Panel values, Panel summaries, const Head& head, Index strip, Panel out) const {
  const Index width = strips.padded_width;
  for (Index row = 0; row < strips.rows_of(strip); ++row) {
    const Panel lines = summary(summaries, head, strip * strips.rows + row);
    for (Index channel = 0; channel < head_width; ++channel) {
      for (Index column = 0; column < width; column += kLanes) {
        out(channel, row * width + column) = values(channel, row * width + column) * lines(channel, column);
      }
    }
  }
}

void Mlaab::head_output(const Kept& maps, Panel keys, const Head& head, Index strip, Panel context, Panel out) const {
  const Panel queries = maps.query.strip(strip).from(head.first_channel);
  const Index pixels = strips.pixels_of(strip);
  for (Index pixel = 0; pixel < pixels; pixel += kLanes) {
    const Floats factor = inverse_length(queries, head_width, pixel);
    for (Index channel = 0; channel < head_width; ++channel) out(channel, pixel) = queries(channel, pixel) * factor;
  }
  times_summary(keys, maps.summaries, head, strip, context);
  multiply(head.transform, context, pixels, out, {transform_bias + head.first_channel, out});
}
