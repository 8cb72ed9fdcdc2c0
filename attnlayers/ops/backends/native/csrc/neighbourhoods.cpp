#include "neighbourhoods.h"

#include <stdexcept>

namespace {

void copy_positions(const Index* source, Index count, Index pixels, std::vector<Index>& target) {
  target.assign(source, source + count);
  for (const Index position : target) {
    if (position < -1 || position >= pixels) throw std::out_of_range("a position of the groups is outside the map");
  }
}

}  // namespace

Neighbourhood::Neighbourhood(const Call& call)
    : overlapping(call.has("reach")),
      reach_(overlapping ? call.integer("reach") : 0),
      pixels_(call.integer("height") * call.integer("width")),
      key_pixels_(call.has("key_pixels") ? call.integer("key_pixels") : pixels_),
      order_(call.has("order") ? call.integers("order", call.integer("batch") * pixels_) : nullptr),
      mask_(call.has("mask") ? call.flags("mask", call.integer("batch") * key_pixels_) : nullptr) {
  if (call.has("queries")) {
    const Index groups = call.integer("groups"), queries = call.integer("queries_each"),
                keys = call.integer("keys_each");
    lists_ = {groups, queries, keys, call.integers("queries", groups * queries), call.integers("keys", groups * keys)};
    if (!call.has("rows")) return;
    lists_.patterns = call.integers("patterns", groups);
    const Index last_pattern = *std::max_element(lists_.patterns, lists_.patterns + groups);
    lists_.rows = call.integers("rows", (last_pattern + 1) * queries * keys);
  } else if (order_) {  // as if the sorted pixels were one long row
    rows_ = {1, 1, 0};
    columns_ = {pixels_, std::min(call.integer("group_size"), pixels_), 0};
  } else {
    const auto axis = [](Index length, Index size, Index shift) { return Axis{length, size, (size - shift) % size}; };
    rows_ = axis(call.integer("height"), call.integer("tile_height"), call.integer("top"));
    columns_ = axis(call.integer("width"), call.integer("tile_width"), call.integer("left"));
  }
}

Index Neighbourhood::most_keys() const {
  if (is_listed()) return lists_.keys_each;
  return overlapping ? key_height() * key_width() : most_queries();
}

Neighbourhood::Size Neighbourhood::size_of(Index group) const {
  if (is_listed()) return {most_queries(), most_keys()};
  const Index row = group / columns_.count(), column = group % columns_.count();
  const Index queries = (rows_.last(row) - rows_.first(row)) * (columns_.last(column) - columns_.first(column));
  return {queries, overlapping || order_ ? most_keys() : queries};
}

std::vector<Index> Neighbourhood::tile_widths() const {
  std::vector<Index> widths;
  for (Index tile = 0; tile < columns_.count(); ++tile) widths.push_back(columns_.last(tile) - columns_.first(tile));
  std::sort(widths.begin(), widths.end());
  widths.erase(std::unique(widths.begin(), widths.end()), widths.end());
  return widths;
}

void Neighbourhood::fill(Index number, Group& group) const {
  group.sample = number / groups_per_sample();
  number %= groups_per_sample();
  if (is_listed()) {
    fill_from_lists(number, group);
  } else if (order_) {
    fill_from_order(number, group);
  } else {
    fill_from_grid(number, group);
  }
  leave_out_hidden_keys(group);
}

void Neighbourhood::fill_from_lists(Index number, Group& group) const {
  copy_positions(lists_.queries + number * lists_.queries_each, lists_.queries_each, pixels_, group.queries);
  copy_positions(lists_.keys + number * lists_.keys_each, lists_.keys_each, key_pixels_, group.keys);
  while (!group.queries.empty() && group.queries.back() < 0) group.queries.pop_back();
  if (has_rows()) group.rows = lists_.rows + lists_.patterns[number] * lists_.queries_each * lists_.keys_each;
}

void Neighbourhood::fill_from_order(Index run, Group& group) const {
  const Index* order = order_ + group.sample * pixels_;
  group.queries.assign(order + columns_.first(run), order + columns_.last(run));
  group.keys = group.queries;
  // The last run is filled up with the last pixels, in reverse.
  for (Index back = pixels_ - 1; Index(group.keys.size()) < columns_.size; --back) group.keys.push_back(order[back]);
}

void Neighbourhood::fill_from_grid(Index tile, Group& group) const {
  const Index tile_row = tile / columns_.count(), tile_column = tile % columns_.count();
  const Index top = rows_.first(tile_row), bottom = rows_.last(tile_row);
  const Index left = columns_.first(tile_column), right = columns_.last(tile_column);
  group.query_columns = group.key_columns = right - left;
  group.queries.clear();
  for (Index row = top; row < bottom; ++row) {
    for (Index column = left; column < right; ++column) group.queries.push_back(row * columns_.length + column);
  }
  if (!overlapping) {
    group.keys = group.queries;
    return;
  }
  group.key_columns = key_width();
  group.keys.clear();
  for (Index row = top - reach_; row < top - reach_ + key_height(); ++row) {
    for (Index column = left - reach_; column < left - reach_ + key_width(); ++column) {
      const bool inside = row >= 0 && row < rows_.length && column >= 0 && column < columns_.length;
      group.keys.push_back(inside ? row * columns_.length + column : -1);
    }
  }
}

void Neighbourhood::leave_out_hidden_keys(Group& group) const {
  const bool* mask = mask_ ? mask_ + group.sample * key_pixels_ : nullptr;
  const Index places = group.keys.size();
  group.key_places.resize(places);
  Index kept = 0;
  for (Index place = 0; place < places; ++place) {
    const Index position = group.keys[place];
    const bool takes_part = position < 0 ? overlapping : !mask || mask[position];
    group.keys[kept] = position;
    group.key_places[kept] = place;
    kept += takes_part;
  }
  group.keys.resize(kept);
  group.key_places.resize(kept);
}
