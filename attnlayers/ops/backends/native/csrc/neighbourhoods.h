// Neighbourhoods: which queries of a map see which keys, and with what bias. See ops/neighbourhoods.py.
#pragma once

#include <map>
#include <vector>

#include "call.h"

// Queries that all see the same keys. A position is a pixel's row times the map's width, plus its column.
struct Group {
  Index sample = 0;
  std::vector<Index> queries, keys;          // a key outside the map is -1
  Index query_columns = 0, key_columns = 0;  // the widths of the two rectangles, if they are rectangles
};

// The groups of a batch: a grid of tiles, whose keys may reach beyond them, or runs of the pixels in a given order.
class Neighbourhood {
 public:
  explicit Neighbourhood(const Call& call);

  Index groups_per_sample() const { return rows_.count() * columns_.count(); }
  Index most_queries() const { return std::min(rows_.size, rows_.length) * std::min(columns_.size, columns_.length); }
  Index most_keys() const { return overlapping ? key_side() * key_side() : most_queries(); }
  Index key_side() const { return columns_.size + 2 * reach_; }
  Index query_side() const { return columns_.size; }
  std::vector<Index> tile_widths() const;

  // `number` counts through the groups of all samples.
  void fill(Index number, Group& group) const;

  const bool overlapping;

 private:
  // Tiles of `size` along one axis. The first starts `lead` before the map does.
  struct Axis {
    Index length, size, lead;

    Index count() const { return divide_up(lead + length, size); }
    Index first(Index tile) const { return std::max<Index>(tile * size - lead, 0); }
    Index last(Index tile) const { return std::min((tile + 1) * size - lead, length); }
  };

  Axis rows_, columns_;
  Index reach_;
  const Index* order_;
};

// A table of relative position biases, copied so that one key's bias for consecutive queries is contiguous, even
// from one row of queries to the next. Its values are multiplied by log2(e), as the scores are.
//
// For tiles that are `width` queries wide, a head's copy has the axes (key column, row of the table, query column).
class BiasTable {
 public:
  // Without the argument `name`, there is no bias.
  BiasTable(const Call& call, const std::string& name, const Neighbourhood& neighbourhood, Index heads);

  bool exists() const { return !copies_.empty(); }
  Index table_rows() const { return side_ * side_; }
  Index copy_size(Index width) const { return key_side_ * side_ * width + kLanes; }
  const float* copy(Index width, Index head) const { return copies_.at(width).row(head); }

  // Where each key's biases start in a copy.
  void find_keys(const Group& group, std::vector<Index>& offsets) const;

  // Calls visit(place in a copy, row of the table) for every value of a copy.
  template <class Visit>
  void for_each_value(Index width, Visit visit) const {
    for (Index key_column = 0, place = 0; key_column < key_side_; ++key_column) {
      for (Index row = 0; row < side_; ++row) {
        for (Index column = 0; column < width; ++column)
          visit(place++, row * side_ + column - key_column + key_side_ - 1);
      }
    }
  }

 private:
  Index key_side_, side_;
  std::map<Index, Buffer> copies_;  // by the width of the tile
};
