// The product's inner loop: a tile of sums that stays in the vector registers.
#pragma once

#include <array>
#include <utility>

#include "product.h"

constexpr int kTileRows = 6;

// The part of a product that has at most kTileColumns columns.
struct Block {
  Matrix left;
  Panel right, out;
  Addends addends;
  const float* upcoming;
  Index upcoming_lines;  // for each row of the output

  void prefetch(Index first_row, Index rows) const {
    constexpr int kForReading = 0, kIntoSecondLevel = 2;
    for (Index line = first_row * upcoming_lines; line < (first_row + rows) * upcoming_lines; ++line) {
      __builtin_prefetch(upcoming + line * kCacheLine, kForReading, kIntoSecondLevel);
    }
  }

  const float* addend_row(Index row) const {
    return addends.row_offsets ? addends.panel.data + addends.row_offsets[row] : addends.panel.row(row);
  }
};

struct Float32Step {
  static Floats apply(Floats sum, Floats left, Floats right) { return sum + left * right; }
};

// Computes the rows from `first_row` to `last_row`, kRows at a time.
template <class Step, int kRows, int kVectors>
void multiply_tiles(const Block& block, Index first_row, Index last_row) {
  const Index row_step = block.left.row_step, depth_step = block.left.depth_step, right_stride = block.right.stride;
  for (Index top = first_row; top < last_row; top += kRows) {
    block.prefetch(top, kRows);
    Floats sums[kRows][kVectors];
    UNROLLED for (int row = 0; row < kRows; ++row) {
      const Floats bias = block.addends.bias ? broadcast(block.addends.bias[top + row]) : Floats{};
      UNROLLED for (int vector = 0; vector < kVectors; ++vector) sums[row][vector] = bias;
    }
    if (block.addends.panel.data) {
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const float* addend = block.addend_row(top + row);
        UNROLLED for (int vector = 0; vector < kVectors; ++vector) sums[row][vector] += load(addend + vector * kLanes);
        if (!block.addends.row_offsets) __builtin_prefetch(addend + kTileColumns);
      }
    }

    const float* left = block.left.data + top * row_step;
    const float* right = block.right.data;
    for (Index remaining = block.left.depth; remaining > 0; --remaining, left += depth_step, right += right_stride) {
      Floats columns[kVectors];
      UNROLLED for (int vector = 0; vector < kVectors; ++vector) columns[vector] = load(right + vector * kLanes);
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Floats factor = broadcast(left[row * row_step]);
        UNROLLED for (int vector = 0; vector < kVectors; ++vector) {
          sums[row][vector] = Step::apply(sums[row][vector], factor, columns[vector]);
        }
      }
    }

    const Panel out = block.out.from(top);
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int vector = 0; vector < kVectors; ++vector) out(row, vector * kLanes) = sums[row][vector];
    }
  }
}

// multiply_tiles for every size of tile, at the index (rows - 1) kTileVectors + (vectors - 1).
template <class Step, int... kIndices>
constexpr auto every_tile_size(std::integer_sequence<int, kIndices...>) {
  return std::array{&multiply_tiles<Step, kIndices / kTileVectors + 1, kIndices % kTileVectors + 1>...};
}

template <class Step>
void multiply_block(const Block& block, Index vectors) {
  static constexpr auto kFunctions = every_tile_size<Step>(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  // The rows are shared evenly among the tiles, since a last tile of one or two rows would be slow.
  const Index rows = block.left.rows, tiles = divide_up(rows, kTileRows);
  const Index height = rows / tiles, rows_in_taller_tiles = rows % tiles * (height + 1);
  if (rows_in_taller_tiles) kFunctions[height * kTileVectors + vectors - 1](block, 0, rows_in_taller_tiles);
  kFunctions[(height - 1) * kTileVectors + vectors - 1](block, rows_in_taller_tiles, rows);
}
