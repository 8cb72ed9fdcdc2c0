#include "product.h"

#include "product_tiles.h"
#if defined(__AVX512BF16__)
#include "product_bf16.h"
#endif

// A deeper product is summed in parts, so that each part of the right side stays in the cache.
constexpr Index kMaxDepth = 384;

void Factor::assign(Matrix source, [[maybe_unused]] bool bf16) {
  matrix = source;
#if defined(__AVX512BF16__)
  rounded = bf16;
  if (!rounded) return;
  const Index rows = round_up(source.rows, kAmxSide), columns = round_up(source.depth, kAmxDepth) / 2;
  if (!pairs.holds(rows, columns)) pairs = Buffer(rows, columns);
  round_left_side(source, pairs);
#endif
}

void multiply(const Factor& left, Panel right, Index columns, Panel out, Addends addends, Upcoming upcoming) {
  const Index lines_for_each_row =
      upcoming.floats ? divide_up(upcoming.floats, kCacheLine * left.matrix.rows * divide_up(columns, kTileColumns))
                      : 0;
  for (Index column = 0; column < columns; column += kTileColumns) {
    const Index vectors = divide_up(std::min(kTileColumns, columns - column), kLanes);
    Block block = {left.matrix, {}, out.from(0, column), addends, upcoming.data, lines_for_each_row};
    upcoming.data += lines_for_each_row * left.matrix.rows * kCacheLine;
    if (addends.panel.data) block.addends.panel.data += column;
    for (Index depth = 0; depth < left.matrix.depth; depth += kMaxDepth) {
      block.left.data = left.matrix.data + depth * left.matrix.depth_step;
      block.left.depth = std::min(kMaxDepth, left.matrix.depth - depth);
      block.right = right.from(depth, column);
#if defined(__AVX512BF16__)
      if (left.rounded) multiply_rounded<kMaxDepth>(left, depth, block, vectors);
#endif
      if (!left.rounded) multiply_block<Float32Step>(block, vectors);
      block.addends = {nullptr, block.out};
    }
  }
}

ProductUnit::ProductUnit(bool bf16) : active_(bf16) {
#if HAS_AMX
  if (active_) configure_amx();
#endif
}

ProductUnit::~ProductUnit() {
#if HAS_AMX
  if (active_) _tile_release();
#endif
}
