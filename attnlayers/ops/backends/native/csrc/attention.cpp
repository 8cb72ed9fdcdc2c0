#include "attention.h"

#include <cmath>
#include <limits>

namespace {

constexpr Index kKeysAtOnce = kTileColumns <= 16 ? 288 : 96;  // whole tiles of the products, in about 20 kB

// The running maximum and sum of one vector of queries' softmax.
struct RunningSoftmax {
  Floats peak = broadcast(std::numeric_limits<float>::lowest()), total = {};

  // Turns a chunk's scores into weights, in place. Returns the factor by which the earlier weights have shrunk.
  Floats add(Panel scores, Index keys) {
    const Floats new_peak = highest(scores, keys, peak);
    const Floats shrinkage = softmax_weight(peak - new_peak);
    peak = new_peak;
    total = total * shrinkage + exponentiate(scores, keys, peak);
    return shrinkage;
  }
};

}  // namespace

Heads Heads::sharing(Index channels, Index count) {
  const Index width = channels / count;
  return {count, width, width, 1 / std::sqrt(float(width))};
}

GroupAttention::GroupAttention(Heads heads, const BiasTable& table, Index most_queries, bool bf16)
    : heads_(heads),
      bf16_(bf16),
      bias_(table, heads.count, most_queries),
      scaled_queries_(heads.key_width, kTileColumns),
      scores_(kKeysAtOnce, kTileColumns),
      sums_(heads.value_width, kTileColumns) {}

void GroupAttention::attend(const Group& group, Index first, Index count, AttentionPanels panels) {
  key_count_ = group.keys.size();
  const std::size_t chunks = divide_up(key_count_, kKeysAtOnce);
  keys_.resize(std::max(keys_.size(), chunks));
  values_.resize(keys_.size());
  if (!chunks) sums_.clear();
  if (!bias_.serves(group, first, 0)) bias_.lay_out(group, first, 0);
  bias_.find_keys(group);
  const Index key_width = heads_.key_width, value_width = heads_.value_width;
  for (Index head = 0; head < heads_.count; ++head) {
    for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
      const Index key = chunk * kKeysAtOnce, keys = std::min(kKeysAtOnce, key_count_ - key);
      const auto channels_by_keys = [&](Panel panel, Index width) {
        if (panels.keys_are_tokens) return matrix_of(panel.from(key, head * width), keys, width).transposed();
        return matrix_of(panel.from(head * width, key), width, keys);
      };
      keys_[chunk].assign(channels_by_keys(panels.keys, key_width).transposed(), bf16_);
      values_[chunk].assign(channels_by_keys(panels.values, value_width), bf16_);
    }
    for (Index query = 0; query < count; query += kTileColumns) {
      attend_block(head, query, std::min(kTileColumns, count - query), panels);
    }
  }
}

void GroupAttention::attend_block(Index head, Index first, Index count, AttentionPanels panels) {
  const Index key_width = heads_.key_width, value_width = heads_.value_width;
  scale_rows(panels.queries.from(head * key_width, first), key_width, count, heads_.scale * kLog2OfE, scaled_queries_);
  RunningSoftmax softmax[kTileVectors];
  for (Index key = 0, chunk = 0; key < key_count_; key += kKeysAtOnce, ++chunk) {
    multiply(keys_[chunk], scaled_queries_, count, scores_, bias_.addends(head, first, key));
    for (Index query = 0; query < count; query += kLanes) {
      const Floats shrinkage = softmax[query / kLanes].add(scores_.from(0, query), keys_[chunk].matrix.rows);
      for (Index channel = 0; chunk > 0 && channel < value_width; ++channel) sums_(channel, query) *= shrinkage;
    }
    multiply(values_[chunk], scores_, count, sums_, {nullptr, chunk > 0 ? Panel(sums_) : Panel{}});
  }
  const Panel out = panels.out.from(head * value_width, first);
  for (Index query = 0; query < count; query += kLanes) {
    const RunningSoftmax& finished = softmax[query / kLanes];
    const Floats share = keep(1.0f / finished.total, finished.total != 0);
    for (Index channel = 0; channel < value_width; ++channel) out(channel, query) = sums_(channel, query) * share;
    for (int lane = 0; panels.log_totals.data && lane < kLanes; ++lane) {
      const float total = finished.total[lane];
      panels.log_totals.row(head)[first + query + lane] =
          total == 0 ? kInfinity : finished.peak[lane] + std::log2(total);
    }
  }
}
