#include "bias.h"

#include <stdexcept>

BiasTable::BiasTable(const Call& call, const std::string& name, const Neighbourhood& neighbourhood, Index heads)
    : neighbourhood(neighbourhood),
      heads_(heads),
      vertical_offsets_(neighbourhood.tile_height() + neighbourhood.key_height() - 1),
      horizontal_offsets_(neighbourhood.tile_width() + neighbourhood.key_width() - 1) {
  if (!call.has(name)) return;
  rows_ = neighbourhood.is_listed() ? call.integer(name + ".rows") : vertical_offsets_ * horizontal_offsets_;
  table_ = call.floats(name, rows_ * heads);
  for (const Index width : neighbourhood.tile_widths()) {
    const Buffer& copy = copies_[width] = Buffer(heads, copy_size(width));
    copy.clear();
    for (Index head = 0; head < heads; ++head) {
      for_each_value(width, [&](Index place, Index row) { copy.row(head)[place] = value(row, head); });
    }
  }
}

float BiasTable::value(Index row, Index head) const {
  if (row == -1) return -kInfinity;
  if (!exists()) return 0;
  if (row < 0 || row >= rows_) throw std::out_of_range("a row of the groups is outside the bias table");
  return table_[row * heads_ + head] * kLog2OfE;
}

GroupBias::GroupBias(const BiasTable& table, Index heads, Index most_queries)
    : table_(table),
      heads_(heads),
      most_queries_(most_queries),
      key_stride_(round_up(most_queries, kLanes)),
      exists_(table.neighbourhood.is_listed() ? table.neighbourhood.has_rows() : table.exists()) {
  if (!table.neighbourhood.has_rows()) return;
  pairs_ = Buffer(heads, size());
  pairs_.clear();
}

bool GroupBias::serves(const Group& group, Index first_query, Index first_head) const {
  if (first_query != first_query_ || first_head != first_head_ || group.query_columns != tile_width_) return false;
  const Index pairs = table_.neighbourhood.most_queries() * table_.neighbourhood.most_keys();
  return group.rows == rows_ || std::equal(rows_, rows_ + pairs, group.rows);
}

void GroupBias::lay_out(const Group& group, Index first_query, Index first_head) {
  tile_width_ = group.query_columns;
  rows_ = group.rows;
  first_query_ = first_query;
  first_head_ = first_head;
  if (!rows_) return;
  for_each_value([&](Index place, Index row) {
    for (Index head = 0; head < heads_; ++head) pairs_.row(head)[place] = table_.value(row, first_head + head);
  });
}

void GroupBias::find_keys(const Group& group) {
  if (!exists_) return;
  key_starts_.clear();
  Index row = 0;  // the places ascend, and a division for each would be slow
  for (const Index place : group.key_places) {
    while (!rows_ && place >= (row + 1) * group.key_columns) ++row;
    key_starts_.push_back(rows_ ? place * key_stride_
                                : table_.start_of_key(tile_width_, row, place - row * group.key_columns));
  }
}

Addends GroupBias::addends(Index head, Index query, Index key) const {
  if (!exists_) return {};
  const float* values = rows_ ? pairs_.row(head) : table_.copy(tile_width_, first_head_ + head) + first_query_;
  return {nullptr, {const_cast<float*>(values) + query}, key_starts_.data() + key};
}

Index GroupBias::size() const {
  const Neighbourhood& neighbourhood = table_.neighbourhood;
  if (neighbourhood.is_listed()) return neighbourhood.most_keys() * key_stride_;
  return table_.copy_size(neighbourhood.tile_width());
}
