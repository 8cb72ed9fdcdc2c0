// The bias of attention scores, laid out so that one key's values for consecutive queries are contiguous.
// It is multiplied by log2(e), as the scores are. A forbidden pair has minus infinity.
#pragma once

#include <map>

#include "neighbourhoods.h"

// A call's table of biases, which all workers share.
//
// Within a tile the bias depends on the relative position alone, so a small copy serves every pair. For tiles that are
// `width` queries wide, a head's copy has the axes (key column, vertical offset, query column).
class BiasTable {
 public:
  // Without the argument `name`, there is no table.
  BiasTable(const Call& call, const std::string& name, const Neighbourhood& neighbourhood, Index heads);

  bool exists() const { return table_ != nullptr; }
  Index rows() const { return rows_; }
  float value(Index row, Index head) const;  // the row -1 forbids a pair; without a table, all others are zero

  Index copy_size(Index width) const { return neighbourhood.key_width() * vertical_offsets_ * width + kLanes; }
  const float* copy(Index width, Index head) const { return copies_.at(width).row(head); }
  Index start_of_key(Index width, Index key_row, Index key_column) const {
    return (key_column * vertical_offsets_ + neighbourhood.key_height() - 1 - key_row) * width;
  }

  // Calls visit(place in a copy, row of the table) for every value of a copy.
  template <class Visit>
  void for_each_value(Index width, Visit visit) const {
    const Index key_width = neighbourhood.key_width();
    for (Index key_column = 0, place = 0; key_column < key_width; ++key_column) {
      for (Index vertical = 0; vertical < vertical_offsets_; ++vertical) {
        const Index first_row = vertical * horizontal_offsets_ + key_width - 1 - key_column;
        for (Index column = 0; column < width; ++column) visit(place++, first_row + column);
      }
    }
  }

  const Neighbourhood& neighbourhood;

 private:
  const float* table_ = nullptr;
  const Index heads_, vertical_offsets_, horizontal_offsets_;
  Index rows_ = 0;
  std::map<Index, Buffer> copies_;  // by the width of the tile
};

// One worker's bias for its current group, for `heads` consecutive heads and at most `most_queries` queries.
//
// A tile uses the table's copy. A listed group has its bias looked up for each pair, and the groups that follow reuse
// that for as long as their rows are the same.
class GroupBias {
 public:
  GroupBias(const BiasTable& table, Index heads, Index most_queries);

  // Whether the values that are laid out now serve this group too. If not, call `lay_out`. Then call `find_keys`.
  bool serves(const Group& group, Index first_query, Index first_head) const;
  void lay_out(const Group& group, Index first_query, Index first_head);
  void find_keys(const Group& group);

  // The biases from this query and this key on. `head` and `query` count from the first ones that are laid out.
  Addends addends(Index head, Index query, Index key) const;

  // For the gradient, which is summed in the same layout: its size, and where each key's values start.
  Index size() const;
  const Index* key_starts() const { return key_starts_.data(); }

  // Calls visit(place in the layout, row of the table) for every value that is laid out.
  template <class Visit>
  void for_each_value(Visit visit) const {
    if (!rows_) return table_.for_each_value(tile_width_, visit);
    const Index keys = table_.neighbourhood.most_keys();
    const Index queries = std::min(most_queries_, table_.neighbourhood.most_queries() - first_query_);
    for (Index key = 0; key < keys; ++key) {
      for (Index query = 0; query < queries; ++query) {
        visit(key * key_stride_ + query, rows_[(first_query_ + query) * keys + key]);
      }
    }
  }

 private:
  const BiasTable& table_;
  const Index heads_, most_queries_, key_stride_;
  const bool exists_;
  Index tile_width_ = 0, first_query_ = -1, first_head_ = -1;
  const Index* rows_ = nullptr;
  Buffer pairs_;  // a row for each head
  std::vector<Index> key_starts_;
};
