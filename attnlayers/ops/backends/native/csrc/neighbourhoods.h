// Neighbourhoods: which queries of a map see which keys. See ops/neighbourhoods.py.
#pragma once

#include <vector>

#include "call.h"

// Queries that share their keys. A position is a pixel's row times the map's width, plus its column.
struct Group {
  Index sample = 0;
  std::vector<Index> queries;     // -1 is an empty place
  std::vector<Index> keys;        // -1 is a key beyond the map, which is zero
  std::vector<Index> key_places;  // the number that each key had before masked keys and empty places were left out
  Index query_columns = 0, key_columns = 0;  // for tiles: the widths of the two rectangles
  const Index* rows = nullptr;               // for lists: the bias table's row for each query and key, if given
};

// The groups of a batch. They are one of these:
// - lists of positions, which can hold any pattern (see ops/lists.py),
// - a grid of tiles, whose keys may reach beyond them,
// - runs of the pixels in a given order.
class Neighbourhood {
 public:
  explicit Neighbourhood(const Call& call);

  Index groups_per_sample() const { return is_listed() ? lists_.groups : rows_.count() * columns_.count(); }
  Index most_queries() const { return is_listed() ? lists_.queries_each : rows_.longest() * columns_.longest(); }
  Index most_keys() const;
  Index key_pixels() const { return key_pixels_; }
  bool is_listed() const { return lists_.queries != nullptr; }
  bool has_rows() const { return lists_.rows != nullptr; }

  // The places in one of a sample's groups, including the empty and the masked ones.
  struct Size {
    Index queries, keys;
  };
  Size size_of(Index group) const;

  // Of a whole tile.
  Index tile_height() const { return rows_.size; }
  Index tile_width() const { return columns_.size; }
  Index key_height() const { return rows_.size + 2 * reach_; }
  Index key_width() const { return columns_.size + 2 * reach_; }
  std::vector<Index> tile_widths() const;

  // `number` counts through the groups of all samples.
  void fill(Index number, Group& group) const;

  const bool overlapping;

 private:
  // Tiles of `size` along one axis. The first starts `lead` before the map does.
  struct Axis {
    Index length = 0, size = 1, lead = 0;

    Index count() const { return divide_up(lead + length, size); }
    Index longest() const { return std::min(size, length); }
    Index first(Index tile) const { return std::max<Index>(tile * size - lead, 0); }
    Index last(Index tile) const { return std::min((tile + 1) * size - lead, length); }
  };

  struct Lists {
    Index groups = 0, queries_each = 0, keys_each = 0;
    const Index *queries = nullptr, *keys = nullptr;
    const Index *rows = nullptr, *patterns = nullptr;  // a matrix of rows for each pattern; each group's pattern
  };

  void fill_from_lists(Index number, Group& group) const;
  void fill_from_order(Index run, Group& group) const;
  void fill_from_grid(Index tile, Group& group) const;
  void leave_out_hidden_keys(Group& group) const;

  Axis rows_, columns_;
  Lists lists_;
  const Index reach_, pixels_, key_pixels_;
  const Index* const order_;
  const bool* const mask_;
};
