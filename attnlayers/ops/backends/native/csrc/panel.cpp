#include "panel.h"

Buffer::Buffer(Index rows, Index columns) : rows_(rows) {
  // With an odd number of lines in a row, the rows do not compete for a few sets of the cache.
  stride = (divide_up(columns, kCacheLine) | 1) * kCacheLine;
  memory_.reset(new float[rows * stride + 3 * kCacheLine]);
  const Index misalignment = reinterpret_cast<std::uintptr_t>(memory_.get()) / sizeof(float) % kCacheLine;
  data = memory_.get() + 2 * kCacheLine - misalignment;
}

// The token of each lane, from `first` on, or null where there is none. Returns whether every lane has one.
static inline bool find_tokens(Tokens tokens, Index first, Index count, float* (&found)[kLanes]) {
  bool all_present = true;
  for (int lane = 0; lane < kLanes; ++lane) {
    const bool present = first + lane < count && tokens.position(first + lane) >= 0;
    found[lane] = present ? tokens.token(first + lane) : nullptr;
    all_present = all_present && present;
  }
  return all_present;
}

void load_tokens(Tokens tokens, Index count, Index channels, Panel panel) {
  for (Index first = 0; first < count; first += kLanes) {
    float* sources[kLanes];
    const bool all_present = find_tokens(tokens, first, count, sources);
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
    float* targets[kLanes];
    const bool all_present = find_tokens(tokens, first, count, targets);
    Index channel = 0;
    Floats square[kLanes];
    for (; all_present && channel + kLanes <= channels; channel += kLanes) {
      UNROLLED for (int row = 0; row < kLanes; ++row) square[row] = panel(channel + row, first);
      transpose(square);
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) store(targets[lane] + channel, square[lane]);
    }
    for (; channel < channels; channel += kLanes) {
      UNROLLED for (int row = 0; row < kLanes; ++row) square[row] = panel(std::min(channel + row, channels - 1), first);
      transpose(square);
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        if (targets[lane]) store_at_most(targets[lane] + channel, square[lane], channels - channel);
      }
    }
  }
}

void copy_tokens(Tokens tokens, Index count, Index channels, Panel rows) {
  constexpr Index kTokensAhead = 6;
  for (Index number = 0; number < count; ++number) {
    if (tokens.position(number) < 0) {
      std::fill_n(rows.row(number), round_up(channels, kLanes), 0.0f);
      continue;
    }
    if (number + kTokensAhead < count) tokens.from(number + kTokensAhead).prefetch(channels);
    const float* source = tokens.token(number);
    for (Index channel = 0; channel < channels; channel += kLanes) {
      rows(number, channel) = load_at_most(source + channel, channels - channel);
    }
  }
}

void apply_gelu(Panel input, Index channels, Index pixels, Panel out) {
  for (Index channel = 0; channel < channels; ++channel) {
    write_gelu(
        divide_up(pixels, kLanes), [=](Index vector) { return load(input.row(channel) + vector * kLanes); },
        [=](Index vector, Floats value) { out(channel, vector * kLanes) = value; });
  }
}

void scale_to_length(Panel input, Index channels, Index pixels, float factor, Panel out) {
  for_each_bundle_of(pixels, [=](Index pixel, auto count) {
    constexpr int kCount = decltype(count)::value;
    const auto inverses = inverse_lengths<kCount>(input.from(0, pixel), channels);
    for (Index channel = 0; channel < channels; ++channel) {
      UNROLLED for (int part = 0; part < kCount; ++part) {
        out(channel, pixel + part * kLanes) = input(channel, pixel + part * kLanes) * (factor * inverses[part]);
      }
    }
  });
}

Floats exponentiate(Panel scores, Index rows, Floats peak) {
  Floats total{};
  const auto read = [=](Index row) { return scores(row, 0) - peak; };
  for_each_bundle(rows, read, [&total, scores](Index first, auto exponents) {
    const auto weights = softmax_weights(exponents);
    Floats sum = weights[0];
    UNROLLED for (int part = 1; part < weights.kSize; ++part) sum += weights[part];
    UNROLLED for (int part = 0; part < weights.kSize; ++part) scores(first + part, 0) = weights[part];
    total += sum;
  });
  return total;
}
