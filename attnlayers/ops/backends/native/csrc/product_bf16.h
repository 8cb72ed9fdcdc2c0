// bfloat16 products, with AVX-512 BF16 or AMX. Both multiply pairs of values of consecutive depths, and one pair
// takes the place of one float.
#pragma once

#include "product_tiles.h"

// An AMX tile has 16 rows of 16 pairs. Both sides of a product are padded with zeros to whole tiles.
constexpr Index kAmxSide = 16, kAmxDepth = 2 * kAmxSide;

// The bfloat16 values of `first`, and then those of `second`.
inline Floats round_in_turn(Floats first, Floats second) { return Floats(_mm512_cvtne2ps_pbh(second, first)); }

// In each lane, the pair of that lane's bfloat16 values from `even` and `odd`.
inline Floats round_in_pairs(Floats even, Floats odd) {
  const Integers lanes = lane_numbers(), sources = lanes | (lanes + kLanes) << 16;
  return Floats(_mm512_permutexvar_epi16(__m512i(sources), __m512i(round_in_turn(even, odd))));
}

inline void round_left_side(Matrix matrix, Panel pairs) {
  for (Index top = 0; top < matrix.rows; top += kAmxSide) {
    const Index rows = std::min(kAmxSide, matrix.rows - top);
    for (Index first = 0; first < matrix.depth; first += kAmxDepth) {
      const Index depth = std::min(kAmxDepth, matrix.depth - first);
      Panel tile = {const_cast<float*>(matrix.data) + top * matrix.row_step + first * matrix.depth_step,
                    matrix.row_step};
      alignas(64) float turned[kAmxSide * kAmxDepth];
      if (matrix.depth_step != 1) {
        transpose({tile.data, matrix.depth_step}, depth, rows, {turned, kAmxDepth});
        tile = {turned, kAmxDepth};
      }
      for (Index row = 0; row < kAmxSide; ++row) {
        const Floats near = row < rows ? load_at_most(tile.row(row), depth) : Floats{};
        const Floats far =
            row < rows && depth > kLanes ? load_at_most(tile.row(row) + kLanes, depth - kLanes) : Floats{};
        pairs(top + row, first / 2) = round_in_turn(near, far);
      }
    }
  }
}

inline void round_right_side(Panel right, Index depth, Index padded_depth, Index vectors, Panel pairs) {
  for (Index row = 0; row < padded_depth; row += 2) {
    for (Index column = 0; column < vectors * kLanes; column += kLanes) {
      const Floats even = row < depth ? load(right.row(row) + column) : Floats{};
      const Floats odd = row + 1 < depth ? load(right.row(row + 1) + column) : Floats{};
      pairs(row / 2, column) = round_in_pairs(even, odd);
    }
  }
}

#if HAS_AMX

constexpr Index kDepthMultiple = kAmxDepth;

// GCC does not know that the tile instructions read and write memory, so it must not move other accesses past them.
inline void memory_barrier() { asm volatile("" ::: "memory"); }

inline void configure_amx() {
  struct alignas(64) Configuration {
    std::uint8_t palette = 1, first_row = 0, reserved[14] = {};
    std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };
  static const Configuration kEightFullTiles;
  asm volatile("ldtilecfg %0" ::"m"(kEightFullTiles));
}

// Up to two by two tiles of sums. Registers 0 to 3 hold the sums, 4 and 5 the left side, and 6 and 7 the right side.
inline void multiply_amx_tiles(const Block& block, Index top, Index column, bool tall, bool wide, Panel sums) {
  const Index left_bytes = block.left.row_step * 4, right_bytes = block.right.stride * 4, sum_bytes = sums.stride * 4;
  memory_barrier();
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (Index pair = 0; pair < block.left.depth; pair += kAmxSide) {
    const float* left = block.left.data + top * block.left.row_step + pair;
    const float* right = block.right.row(pair) + column;
    _tile_loadd(4, left, left_bytes);
    _tile_loadd(6, right, right_bytes);
    _tile_dpbf16ps(0, 4, 6);
    if (wide) {
      _tile_loadd(7, right + kAmxSide, right_bytes);
      _tile_dpbf16ps(1, 4, 7);
    }
    if (tall) {
      _tile_loadd(5, left + kAmxSide * block.left.row_step, left_bytes);
      _tile_dpbf16ps(2, 5, 6);
    }
    if (tall && wide) _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, sums.row(0), sum_bytes);
  if (wide) _tile_stored(1, sums.row(0) + kAmxSide, sum_bytes);
  if (tall) _tile_stored(2, sums.row(kAmxSide), sum_bytes);
  if (tall && wide) _tile_stored(3, sums.row(kAmxSide) + kAmxSide, sum_bytes);
  memory_barrier();
}

inline void multiply_pairs(const Block& block, Index vectors) {
  constexpr Index kRows = 2 * kAmxSide;
  alignas(64) float memory[kRows * kTileColumns];
  const Panel sums = {memory, kTileColumns}, out = block.out;
  const Index columns = vectors * kLanes;
  for (Index top = 0; top < block.left.rows; top += kRows) {
    const Index rows = std::min(kRows, block.left.rows - top);
    for (Index column = 0; column < columns; column += 2 * kAmxSide) {
      multiply_amx_tiles(block, top, column, rows > kAmxSide, columns - column > kAmxSide, sums.from(0, column));
    }
    for (Index row = 0; row < rows; ++row) {
      block.prefetch(top + row, 1);
      const float bias = block.addends.bias ? block.addends.bias[top + row] : 0;
      const float* addend = block.addends.panel.data ? block.addend_row(top + row) : nullptr;
      for (Index column = 0; column < columns; column += kLanes) {
        out(top + row, column) = sums(row, column) + bias + (addend ? load(addend + column) : Floats{});
      }
    }
  }
}

#else

constexpr Index kDepthMultiple = 2;

struct PairStep {
  static Floats apply(Floats sum, Floats left, Floats right) {
    return _mm512_dpbf16_ps(sum, __m512bh(left), __m512bh(right));
  }
};

inline void multiply_pairs(const Block& block, Index vectors) { multiply_block<PairStep>(block, vectors); }

#endif

// The block's left side is that of `left`, from `first_depth` on. kMaxDepth bounds its depth.
template <Index kMaxDepth>
void multiply_rounded(const Factor& left, Index first_depth, Block block, Index vectors) {
  alignas(64) float memory[kMaxDepth / 2 * kTileColumns];
  const Panel right_pairs = {memory, kTileColumns};
  const Index padded_depth = round_up(block.left.depth, kDepthMultiple);
  round_right_side(block.right, block.left.depth, padded_depth, vectors, right_pairs);
  block.left = matrix_of(left.pairs.from(0, first_depth / 2), block.left.rows, padded_depth / 2);
  block.right = right_pairs;
  multiply_pairs(block, vectors);
}
