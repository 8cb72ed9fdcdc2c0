// The matrix product that every kernel is built on.
#pragma once

#include "panel.h"

#if defined(__AMX_BF16__) || defined(__AMXBF16__)  // older versions of Clang have the second name
#define HAS_AMX 1
#endif

// The columns that a product works on at once. Callers that choose a block size use a multiple of it.
constexpr Index kTileColumns = kTileVectors * kLanes;

// A view of a matrix. One of its two steps is 1.
struct Matrix {
  const float* data = nullptr;
  Index rows = 0, depth = 0, row_step = 0, depth_step = 1;

  Matrix transposed() const { return {data, depth, rows, depth_step, row_step}; }
};

inline Matrix matrix_of(Panel panel, Index rows, Index depth) { return {panel.data, rows, depth, panel.stride, 1}; }

// The left side of any number of products. In float32 it is only a view. For bfloat16 products it holds a rounded
// copy, and `multiply` then rounds the right side too. Sums are always float32.
class Factor {
 public:
  Factor() = default;
  Factor(Matrix source, bool bf16) { assign(source, bf16); }

  void assign(Matrix source, bool bf16);

  Matrix matrix;
  bool rounded = false;
  Buffer pairs;  // each float holds two bfloat16 values of consecutive depths
};

// What a product is added to. Any part may be left out.
struct Addends {
  const float* bias = nullptr;         // one value for each row
  Panel panel = {};                    // this may be the product's own output
  const Index* row_offsets = nullptr;  // where each row starts in the panel, in place of its stride
};

// Memory that the caller will soon need. A product fetches it into the cache bit by bit, while it computes.
struct Upcoming {
  const float* data = nullptr;
  Index floats = 0;
};

// out = left right + addends. `columns` is rounded up to whole vectors.
void multiply(const Factor& left, Panel right, Index columns, Panel out, Addends addends = {}, Upcoming upcoming = {});

// out += left right.
inline void multiply_add(const Factor& left, Panel right, Index columns, Panel out, Upcoming upcoming = {}) {
  multiply(left, right, columns, out, {nullptr, out}, upcoming);
}

// A thread holds one of these while it computes bfloat16 products. It sets up AMX, and otherwise does nothing.
class ProductUnit {
 public:
  explicit ProductUnit(bool bf16);
  ~ProductUnit();

 private:
  [[maybe_unused]] bool active_;
};
