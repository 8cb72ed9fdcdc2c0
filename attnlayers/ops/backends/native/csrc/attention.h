// Softmax attention within one group, on panels.
//
// The queries are in the vector lanes. A block of them meets the keys a chunk at a time, so the scores stay in the
// first-level cache and the score matrix never exists. Scores are to base 2.
#pragma once

#include "neighbourhoods.h"

// The heads' channels follow one another in each panel.
struct AttentionPanels {
  Panel queries, keys, values, out;
  Panel log_totals = {};  // if given, it receives log2 of each softmax's denominator, with a row for each head
};

class GroupAttention {
 public:
  GroupAttention(Index heads, Index head_width, float scale, const BiasTable& bias, bool bf16);

  // Computes `count` of the group's queries, from `first` on. The panels of queries and results start at `first`.
  // `out` may be the panel of the queries.
  void attend(const Group& group, Index first, Index count, AttentionPanels panels);

 private:
  void attend_block(Panel queries, Index count, const float* bias, Panel out, float* log_totals);

  const Index heads_, head_width_;
  const float scale_;
  const BiasTable& bias_;
  const bool bf16_;
  Index key_count_ = 0;
  std::vector<Index> key_offsets_;
  std::vector<Factor> keys_, values_;  // one for each chunk
  Buffer scaled_queries_, scores_, sums_;
};

// Where the biases of a block of queries are, for a chunk of keys. `bias` is null if there are none.
inline Addends bias_addends(const float* bias, const std::vector<Index>& key_offsets, Index first_key) {
  return bias ? Addends{nullptr, {const_cast<float*>(bias)}, key_offsets.data() + first_key} : Addends{};
}
