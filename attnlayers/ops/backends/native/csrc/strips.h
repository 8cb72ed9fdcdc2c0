// Strips: a map's pixels in reading order, cut into panels that are small enough for the cache.
//
// A strip may start and end anywhere in a row. Only the last one has padding, up to a whole vector. That padding holds
// finite values in a forward pass and zero gradients in a backward pass, so it never reaches a result.
#pragma once

#include <vector>

#include "call.h"

struct Offset {
  int down, across;
};

// Where the shift takes each group of channels from: the groups move left, right, up and down, and the last one stays.
constexpr int kShiftGroups = 5;
constexpr Offset kShiftSources[kShiftGroups] = {{0, 1}, {0, -1}, {1, 0}, {-1, 0}, {0, 0}};

// One map in strips. With fewer slots than strips it is a ring, which holds the latest ones.
struct StripMap {
  Panel first;
  Index strip_step = 0, slots = 0;

  Panel strip(Index number) const { return {first.data + number % slots * strip_step, first.stride}; }

  Upcoming upcoming(Index number, Index channels) const {
    return number < slots ? Upcoming{strip(number).data, channels * first.stride} : Upcoming{};
  }
};

// A mask of the lanes from `first` to `last`. Either may be outside the vector.
inline Integers lanes_between(Index first, Index last) {
  return first_lanes(std::clamp<Index>(last, 0, kLanes)) & ~first_lanes(std::clamp<Index>(first, 0, kLanes));
}

// The part of one row of the map that lies in one strip.
struct RowPart {
  Index row, first_column, last_column;
  Index first_place;  // in the strip

  // Calls visit(place in the strip, column, mask) for each vector of the strip that holds some of these pixels. The
  // column is that of lane 0, which may be negative, times `column_step`. The mask has the lanes of this row.
  template <class Visit>
  void for_each_vector(Index column_step, Visit visit) const {
    Index place = first_place - first_place % kLanes, column = first_column - first_place % kLanes;
    const Index last = last_column;
    if (column < first_column) {
      visit(place, column * column_step, lanes_between(first_column - column, last - column));
      place += kLanes;
      column += kLanes;
    }
    for (; column + kLanes <= last; place += kLanes, column += kLanes) visit(place, column * column_step, ~Integers{});
    if (column < last) visit(place, column * column_step, first_lanes(last - column));
  }
};

enum class Direction { kForward = 1, kBackward = -1 };

class Strips {
 public:
  explicit Strips(const Call& call);

  Index pixels_of(Index strip) const { return pixels_before[strip + 1] - pixels_before[strip]; }
  Index padded_pixels_of(Index strip) const { return round_up(pixels_of(strip), kLanes); }

  void load(const Maps& maps, Index sample, Index strip, Index channels, Panel panel) const {
    load_tokens(maps.tokens(sample, strip * length), pixels_of(strip), channels, panel);
  }

  void store(Panel panel, Index channels, const Maps& maps, Index sample, Index strip) const {
    store_tokens(panel, pixels_of(strip), channels, maps.tokens(sample, strip * length));
  }

  Upcoming upcoming(const Maps& maps, Index sample, Index strip) const {
    if (strip >= count) return {};
    return {maps.tokens(sample, strip * length).data, pixels_of(strip) * maps.token_step};
  }

  // One strip of ops.shift_channels of a map, or of its transpose. Padding becomes zero. GELU may follow at once,
  // and then hides the time that the copy takes.
  void shift(const StripMap& source, Index strip, Index channels, Direction direction, Panel out,
             bool with_gelu = false) const;

  template <class Visit>
  void for_each_row(Index strip, Visit visit) const {
    RowPart part = {strip * length / width, strip * length % width, 0, 0};
    for (; part.first_place < pixels_of(strip); ++part.row, part.first_column = 0) {
      part.last_column = std::min(width, part.first_column + pixels_of(strip) - part.first_place);
      visit(part);
      part.first_place += part.last_column - part.first_column;
    }
  }

  const Index height, width;
  const Index length, count;         // the pixels of a whole strip, and the number of strips
  const Index reach;                 // how many strips a shift reads on each side
  std::vector<Index> pixels_before;  // each strip, and then the end of the map

 private:
  std::vector<float> columns_;  // of the first pixels of the map
};

struct StripBuffer : StripMap {
  StripBuffer(const Strips& strips, Index channels, Index most_slots)
      : memory(channels * std::min(most_slots, strips.count), strips.length) {
    first = memory;
    strip_step = channels * memory.stride;
    slots = std::min(most_slots, strips.count);
  }

  Buffer memory;
};
