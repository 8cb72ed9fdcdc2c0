// Panels: the layout that the kernels compute in.
//
// PyTorch hands over tokens, in which the channels of one pixel lie side by side. A panel has a row for each channel
// instead, so that a vector holds one channel of several pixels. Any number of channels then needs no padding, and a
// sum over channels or keys needs no work across lanes.
#pragma once

#include <memory>

#include "functions.h"

constexpr Index kCacheLine = 16;  // floats

// A view of rows of floats. Each row has room for a whole number of vectors.
struct Panel {
  float* data = nullptr;
  Index stride = 0;

  float* row(Index number) const { return data + number * stride; }
  Panel from(Index first_row, Index first_column = 0) const { return {row(first_row) + first_column, stride}; }

  // The vector that starts at this row and column.
  UnalignedFloats& operator()(Index number, Index column) const {
    return *reinterpret_cast<UnalignedFloats*>(row(number) + column);
  }
};

// A panel that owns its memory, which starts uninitialised. One vector before it and one after it may be read.
class Buffer : public Panel {
 public:
  Buffer() = default;
  Buffer(Index rows, Index columns);

  bool holds(Index rows, Index columns) const { return rows <= rows_ && columns <= stride; }
  void clear() const { std::fill_n(data - kLanes, rows_ * stride + 2 * kLanes, 0.0f); }

 private:
  Index rows_ = 0;
  std::unique_ptr<float[]> memory_;
};

// Some pixels of a channels-last map: those at `positions`, or else consecutive ones. A negative position is outside
// the map: it reads as zero, and is not written.
struct Tokens {
  float* data = nullptr;
  Index step = 0;
  const Index* positions = nullptr;

  Index position(Index number) const { return positions ? positions[number] : number; }
  float* token(Index number) const { return data + position(number) * step; }
  Tokens from(Index number) const { return positions ? at(positions + number) : Tokens{token(number), step}; }
  Tokens at(const Index* chosen) const { return {data, step, chosen}; }

  // Starts to fetch the first token into the cache. GCC would drop a call of a function that does nothing else.
  [[gnu::always_inline]] void prefetch(Index channels) const {
    if (position(0) < 0) return;
    for (Index channel = 0; channel < channels; channel += kCacheLine) __builtin_prefetch(token(0) + channel);
    __builtin_prefetch(token(0) + channels - 1);
  }
};

// Fills a panel from `count` tokens. The rest of the last vector of each row becomes zero.
void load_tokens(Tokens tokens, Index count, Index channels, Panel panel);
void store_tokens(Panel panel, Index count, Index channels, Tokens tokens);

// Copies each of `count` tokens into a row of its own. The rest of the row's last vector becomes zero.
void copy_tokens(Tokens tokens, Index count, Index channels, Panel rows);

// Swaps the rows and the columns of a panel. The rest of the last vector of each new row becomes zero.
inline void transpose(Panel source, Index rows, Index columns, Panel target) {
  load_tokens({source.data, source.stride}, rows, columns, target);
}

void apply_gelu(Panel input, Index channels, Index pixels, Panel out);

// One over each pixel's L2 norm, for kCount vectors of pixels. As in ops.unit_norm, a zero vector stays zero.
template <int kCount>
inline Bundle<kCount> inverse_lengths(Panel panel, Index channels) {
  const auto squares = sum_channels<kCount>(
      channels, [=](Index channel, int part) { return panel(channel, part * kLanes) * panel(channel, part * kLanes); });
  return Bundle<kCount>::of([&](int part) { return 1.0f / square_root(maximum(broadcast(1e-24f), squares[part])); });
}

// out = factor times ops.unit_norm of each pixel's channels.
void scale_to_length(Panel input, Index channels, Index pixels, float factor, Panel out);

inline void scale_rows(Panel input, Index channels, Index pixels, float factor, Panel out) {
  for (Index channel = 0; channel < channels; ++channel) {
    for (Index pixel = 0; pixel < pixels; pixel += kLanes) out(channel, pixel) = input(channel, pixel) * factor;
  }
}

// target = first + second, for `count` floats of one token. `second` may be the target itself.
inline void store_sum(const float* first, const float* second, Index count, float* target) {
  for (Index done = 0; done < count; done += kLanes) {
    const Index remaining = count - done;
    store_at_most(target + done, load_at_most(first + done, remaining) + load_at_most(second + done, remaining),
                  remaining);
  }
}

inline void add_to_token(const float* source, Index count, float* target) { store_sum(source, target, count, target); }

// The maximum of `bound` and the first vector of each row.
inline Floats highest(Panel scores, Index rows, Floats bound) {
  Floats peaks[4] = {bound, bound, bound, bound};
  Index row = 0;
  for (; row + 4 <= rows; row += 4) {
    UNROLLED for (int part = 0; part < 4; ++part) peaks[part] = maximum(peaks[part], scores(row + part, 0));
  }
  for (; row < rows; ++row) peaks[0] = maximum(peaks[0], scores(row, 0));
  return maximum(maximum(peaks[0], peaks[1]), maximum(peaks[2], peaks[3]));
}

// Replaces the first vector of each row by 2^(score - peak), and returns the sum of these weights.
Floats exponentiate(Panel scores, Index rows, Floats peak);
