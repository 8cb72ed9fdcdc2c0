#include "panel.h"

Buffer::Buffer(Index rows, Index columns) : rows_(rows) {
  constexpr Index kLine = 16;  // floats in a cache line
  // With an odd number of lines in a row, the rows do not compete for a few sets of the cache.
  stride = (divide_up(columns, kLine) | 1) * kLine;
  memory_.reset(new float[rows * stride + 3 * kLine]);
  const Index misalignment = reinterpret_cast<std::uintptr_t>(memory_.get()) / sizeof(float) % kLine;
  data = memory_.get() + 2 * kLine - misalignment;
}

void load_tokens(Tokens tokens, Index count, Index channels, Panel panel) {
  for (Index first = 0; first < count; first += kLanes) {
    const float* sources[kLanes];
    bool all_present = true;
    for (int lane = 0; lane < kLanes; ++lane) {
      const bool present = first + lane < count && tokens.position(first + lane) >= 0;
      sources[lane] = present ? tokens.token(first + lane) : nullptr;
      all_present = all_present && present;
    }
    Index channel = 0;
    Floats square[kLanes];
    for (; all_present && channel + kLanes <= channels; channel += kLanes) {
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) square[lane] = load(sources[lane] + channel);
      transpose(square);
      UNROLLED for (int row = 0; row < kLanes; ++row) panel(channel + row, first) = square[row];
    }
    for (; channel < channels; channel += kLanes) {
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = sources[lane] ? load_at_most(sources[lane] + channel, channels - channel) : Floats{};
      }
      transpose(square);
      UNROLLED for (int row = 0; row < kLanes; ++row) {
        if (channel + row < channels) panel(channel + row, first) = square[row];
      }
    }
  }
}

void store_tokens(Panel panel, Index count, Index channels, Tokens tokens) {
  for (Index first = 0; first < count; first += kLanes) {
    const Index present = std::min<Index>(kLanes, count - first);
    float* targets[kLanes] = {};
    for (int lane = 0; lane < present; ++lane) targets[lane] = tokens.token(first + lane);
    Index channel = 0;
    Floats square[kLanes];
    for (; present == kLanes && channel + kLanes <= channels; channel += kLanes) {
      UNROLLED for (int row = 0; row < kLanes; ++row) square[row] = panel(channel + row, first);
      transpose(square);
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) store(targets[lane] + channel, square[lane]);
    }
    for (; channel < channels; channel += kLanes) {
      UNROLLED for (int row = 0; row < kLanes; ++row) square[row] = panel(std::min(channel + row, channels - 1), first);
      transpose(square);
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        if (lane < present) store_at_most(targets[lane] + channel, square[lane], channels - channel);
      }
    }
  }
}

void apply_gelu(Panel input, Index channels, Index pixels, Panel out) {
  for (Index channel = 0; channel < channels; ++channel) {
    for (Index pixel = 0; pixel < pixels; pixel += kLanes) out(channel, pixel) = gelu(input(channel, pixel));
  }
}
