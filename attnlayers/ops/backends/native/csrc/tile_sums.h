// Sums over each head's tiles, taken while the workers go through their strips.
//
// A row of tiles has a few *lines* of sums. The workers first sum each column on its own, and the row is *finished* by
// summing across each tile, after which every column holds its tile's value. A worker whose share starts within a row
// of tiles keeps its sums for that row apart. They are merged later, in the order of the workers.
#pragma once

#include "strips.h"

// One head's tiles, and the layout of their lines. A line is as wide as the map, with room for a vector beyond each
// end. But if the tiles are as wide as the map, all columns share one vector.
struct HeadTiles {
  HeadTiles(const Strips& strips, Index head, Index tile_height, Index tile_width, Index earlier_floats)
      : head(head),
        height(tile_height),
        rows(divide_up(strips.height, tile_height)),
        column_step(tile_width < strips.width ? 1 : 0),
        width(column_step ? tile_width : kLanes),
        line_width(column_step ? strips.width : kLanes),
        margin(column_step * kCacheLine),
        stride(round_up(line_width, kCacheLine) + 2 * margin),
        floats_before(earlier_floats) {}

  // Replaces each value of a line by the sum over the columns of its tile.
  void sum_across(float* line) const {
    for (Index left = 0; width > 1 && left < line_width; left += width) {
      const Index count = std::min(width, line_width - left);
      Floats sums{};
      for (Index done = 0; done < count; done += kLanes) sums += load_at_most(line + left + done, count - done);
      const Floats total = broadcast(sum_of_lanes(sums));
      for (Index done = 0; done < count; done += kLanes) store_at_most(line + left + done, total, count - done);
    }
  }

  Index head, height, rows;
  Index column_step, width, line_width;  // `width` is that of a tile within a line
  Index margin, stride;
  Index floats_before;  // those of the earlier heads, if each row of tiles had one line
};

// The lines of one sample.
struct TileLines {
  Panel of(const HeadTiles& tiles, Index row) const {
    return {memory + (tiles.floats_before + row / tiles.height * tiles.stride) * count + tiles.margin, tiles.stride};
  }

  float* memory;
  Index count;  // for each row of tiles
};

// A Rule has start(tiles, lines), which follows their zeroing, merge(tiles, other, lines) and finish(tiles, lines).
template <class Rule>
class TileSums {
 public:
  TileSums(const Call& call, const Strips& strips, Rule rule, Index heads, Index lines)
      : strips_(strips),
        rule_(rule),
        heads_(heads),
        apart_(call.threads * heads, lines * (round_up(strips.width, kCacheLine) + 2 * kCacheLine)),
        starts_(call.threads) {}

  // Calls add_row(lines, part) for each row of one strip of the share. The strips must come in order.
  template <class AddRow>
  void add(Share share, Index strip, const HeadTiles& tiles, TileLines sums, AddRow add_row) {
    const Index share_start = share.first * strips_.length, width = strips_.width;
    if (strip == share.first && strip > 0) starts_[share.worker] = {share.sample, share_start};
    strips_.for_each_row(strip, [&](RowPart part) {
      const Index top = part.row / tiles.height * tiles.height, bottom = std::min(top + tiles.height, strips_.height);
      const bool is_apart = top * width < share_start;
      const Panel lines = is_apart ? apart(share.worker, tiles) : sums.of(tiles, top);
      if (part.row * width + part.first_column == std::max(top * width, share_start)) {
        std::fill_n(lines.data - tiles.margin, sums.count * lines.stride, 0.0f);
        rule_.start(tiles, lines);
      }
      add_row(lines, part);
      if (!is_apart && part.row == bottom - 1 && part.last_column == width) rule_.finish(tiles, lines);
    });
  }

  // Finishes the rows of tiles that several workers have shared.
  void merge(Index sample, const HeadTiles& tiles, TileLines sums) const {
    Panel unfinished;
    for (Index worker = 0; worker < Index(starts_.size()); ++worker) {
      const Start start = starts_[worker];
      if (start.sample != sample || start.pixel % (tiles.height * strips_.width) == 0) continue;
      const Panel lines = sums.of(tiles, start.pixel / strips_.width);
      if (unfinished.data && unfinished.data != lines.data) rule_.finish(tiles, unfinished);
      rule_.merge(tiles, apart(worker, tiles), lines);
      unfinished = lines;
    }
    if (unfinished.data) rule_.finish(tiles, unfinished);
  }

 private:
  struct Start {
    Index sample = -1, pixel = 0;
  };

  Panel apart(Index worker, const HeadTiles& tiles) const {
    return {apart_.row(worker * heads_ + tiles.head) + tiles.margin, tiles.stride};
  }

  const Strips& strips_;
  const Rule rule_;
  const Index heads_;
  const Buffer apart_;         // the lines of one row of tiles for each worker and head
  std::vector<Start> starts_;  // of each worker's share, if that is within a sample
};
