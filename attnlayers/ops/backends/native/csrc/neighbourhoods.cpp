#include "neighbourhoods.h"

Neighbourhood::Neighbourhood(const Call& call)
    : overlapping(call.has("reach")),
      reach_(overlapping ? call.integer("reach") : 0),
      order_(call.has("order") ? call.integers("order") : nullptr) {
  const Index height = call.integer("height"), width = call.integer("width");
  if (order_) {  // as if the sorted pixels were one long row
    rows_ = {1, 1, 0};
    columns_ = {height * width, std::min(call.integer("group_size"), height * width), 0};
    return;
  }
  const auto axis = [](Index length, Index size, Index shift) { return Axis{length, size, (size - shift) % size}; };
  rows_ = axis(height, call.integer("tile_height"), call.integer("top"));
  columns_ = axis(width, call.integer("tile_width"), call.integer("left"));
}

std::vector<Index> Neighbourhood::tile_widths() const {
  std::vector<Index> widths;
  for (Index tile = 0; tile < columns_.count(); ++tile) widths.push_back(columns_.last(tile) - columns_.first(tile));
  std::sort(widths.begin(), widths.end());
  widths.erase(std::unique(widths.begin(), widths.end()), widths.end());
  return widths;
}

void Neighbourhood::fill(Index number, Group& group) const {
  const Index tile = number % groups_per_sample(), tile_row = tile / columns_.count(),
              tile_column = tile % columns_.count();
  const Index top = rows_.first(tile_row), bottom = rows_.last(tile_row);
  const Index left = columns_.first(tile_column), right = columns_.last(tile_column);
  group.sample = number / groups_per_sample();
  group.query_columns = group.key_columns = right - left;
  if (order_) {
    const Index* order = order_ + group.sample * columns_.length;
    group.queries.assign(order + left, order + right);
    group.keys = group.queries;
    // The last run is filled up with the last pixels, in reverse.
    for (Index back = columns_.length - 1; Index(group.keys.size()) < columns_.size; --back) {
      group.keys.push_back(order[back]);
    }
    return;
  }
  group.queries.clear();
  for (Index row = top; row < bottom; ++row) {
    for (Index column = left; column < right; ++column) group.queries.push_back(row * columns_.length + column);
  }
  if (!overlapping) {
    group.keys = group.queries;
    return;
  }
  group.key_columns = key_side();
  group.keys.clear();
  for (Index row = top - reach_; row < top - reach_ + key_side(); ++row) {
    for (Index column = left - reach_; column < left - reach_ + key_side(); ++column) {
      const bool inside = row >= 0 && row < rows_.length && column >= 0 && column < columns_.length;
      group.keys.push_back(inside ? row * columns_.length + column : -1);
    }
  }
}

BiasTable::BiasTable(const Call& call, const std::string& name, const Neighbourhood& neighbourhood, Index heads)
    : key_side_(neighbourhood.key_side()), side_(neighbourhood.query_side() + key_side_ - 1) {
  if (!call.has(name)) return;
  const float* table = call.floats(name);
  for (const Index width : neighbourhood.tile_widths()) {
    const Buffer& copy = copies_[width] = Buffer(heads, copy_size(width));
    copy.clear();
    for (Index head = 0; head < heads; ++head) {
      for_each_value(width,
                     [&](Index place, Index row) { copy.row(head)[place] = table[row * heads + head] * kLog2OfE; });
    }
  }
}

void BiasTable::find_keys(const Group& group, std::vector<Index>& offsets) const {
  offsets.clear();
  for (Index row = 0; offsets.size() < group.keys.size(); ++row) {
    for (Index column = 0; column < group.key_columns; ++column) {
      offsets.push_back((column * side_ + key_side_ - 1 - row) * group.query_columns);
    }
  }
}
