#include "strips.h"

Strips::Strips(const Call& call)
    : height(call.integer("height")),
      width(call.integer("width")),
      length(call.integer("strip_length")),
      count(divide_up(height * width, length)),
      reach(divide_up(width, length)),
      columns_(width + length) {
  for (Index strip = 0; strip <= count; ++strip) pixels_before.push_back(std::min(strip * length, height * width));
  for (Index pixel = 0; pixel < width + length; ++pixel)
    columns_[pixel] = pixel < width ? pixel : columns_[pixel - width];
}

void Strips::shift(const StripMap& source, Index strip, Index channels, Direction direction, Panel out,
                   bool with_gelu) const {
  const Index group_size = channels / kShiftGroups, start = strip * length, pixels = pixels_of(strip);
  const float* columns = &columns_[start % width];
  for (int group = group_size > 0 ? 0 : kShiftGroups - 1; group < kShiftGroups; ++group) {
    const Index first = group * group_size, last = group == kShiftGroups - 1 ? channels : first + group_size;
    const int across = kShiftSources[group].across * int(direction);
    const Index source_start = start + kShiftSources[group].down * int(direction) * width + across;
    const float column_without_source = across > 0 ? width - 1 : across < 0 ? 0 : -1;

    // The source is the end of one strip and the start of the next. Where they are outside the map, any strip will do.
    const Index earlier = (source_start + reach * length) / length - reach, skipped = source_start - earlier * length;
    const Panel before = source.strip(std::max<Index>(earlier, 0)),
                after = source.strip(std::max<Index>(earlier + 1, 0));
    for (Index place = 0; place < pixels; place += kLanes) {
      const Index left_in_earlier = length - skipped - place;
      const Panel low = left_in_earlier > 0 ? before.from(first, skipped + place) : after.from(first, -left_in_earlier);
      const Panel high = left_in_earlier >= kLanes ? low : after.from(first, -left_in_earlier);
      const Index valid = std::min(pixels, height * width - source_start) - place;
      const Integers exists =
          lanes_between(-source_start - place, valid) & (::load(columns + place) != column_without_source);
      const Integers from_low = exists & first_lanes(left_in_earlier), from_high = exists & ~from_low;
      const auto read = [=](Index channel) {
        return keep(low(channel, 0), from_low) + keep(high(channel, 0), from_high);
      };
      const Panel target = out.from(first, place);
      if (!with_gelu) {
        for (Index channel = 0; channel < last - first; ++channel) target(channel, 0) = read(channel);
      } else if (low.data == high.data) {
        write_gelu(
            last - first, [=](Index channel) { return keep(low(channel, 0), exists); },
            [=](Index channel, Floats value) { target(channel, 0) = value; });
      } else {
        write_gelu(last - first, read, [=](Index channel, Floats value) { target(channel, 0) = value; });
      }
    }
  }
}
