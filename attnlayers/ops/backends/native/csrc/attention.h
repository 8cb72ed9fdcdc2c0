// Softmax attention within one group, on panels.
//
// The queries are in the vector lanes. A block of them meets the keys a chunk at a time, so the scores stay in the
// first-level cache and the score matrix never exists. Scores are to base 2.
#pragma once

#include "bias.h"

// The heads' channels follow one another in each panel.
struct AttentionPanels {
  Panel queries, keys, values, out;
  Panel log_totals = {};         // if given, it receives log2 of each softmax's denominator, with a row for each head
  bool keys_are_tokens = false;  // whether the keys and values have a row for each key, and not for each channel
};

struct Heads {
  Index count, key_width, value_width;
  float scale;

  // Heads that share `channels` evenly, with the usual scale.
  static Heads sharing(Index channels, Index count);
};

class GroupAttention {
 public:
  // `most_queries` limits the `count` of a call.
  GroupAttention(Heads heads, const BiasTable& table, Index most_queries, bool bf16);

  // Computes `count` of the group's queries, from `first` on. The panels of queries and results start at `first`.
  // `out` may be the panel of the queries, if the values are no wider than they are.
  // A query without a key gives zeros, and a log total of plus infinity.
  void attend(const Group& group, Index first, Index count, AttentionPanels panels);

 private:
  void attend_block(Index head, Index first, Index count, AttentionPanels panels);

  const Heads heads_;
  const bool bf16_;
  GroupBias bias_;
  Index key_count_ = 0;
  std::vector<Factor> keys_, values_;  // one for each chunk
  Buffer scaled_queries_, scores_, sums_;
};
