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
    Floats peaks[4] = {peak, peak, peak, peak};
    Index key = 0;
    for (; key + 4 <= keys; key += 4) {
      UNROLLED for (int part = 0; part < 4; ++part) peaks[part] = maximum(peaks[part], scores(key + part, 0));
    }
    for (; key < keys; ++key) peaks[0] = maximum(peaks[0], scores(key, 0));
    const Floats new_peak = maximum(maximum(peaks[0], peaks[1]), maximum(peaks[2], peaks[3]));
    const Floats shrinkage = softmax_weight(peak - new_peak);
    peak = new_peak;
    total = total * shrinkage + exponentiate(scores, keys, peak);
    return shrinkage;
  }
};

}  // namespace

GroupAttention::GroupAttention(Index heads, Index head_width, float scale, const BiasTable& bias, bool bf16)
    : heads_(heads),
      head_width_(head_width),
      scale_(scale * kLog2OfE),
      bias_(bias),
      bf16_(bf16),
      scaled_queries_(head_width, kTileColumns),
      scores_(kKeysAtOnce, kTileColumns),
      sums_(head_width, kTileColumns) {}

void GroupAttention::attend(const Group& group, Index first, Index count, AttentionPanels panels) {
  key_count_ = group.keys.size();
  const std::size_t chunks = divide_up(key_count_, kKeysAtOnce);
  keys_.resize(std::max(keys_.size(), chunks));
  values_.resize(keys_.size());
  if (bias_.exists()) bias_.find_keys(group, key_offsets_);
  for (Index head = 0; head < heads_; ++head) {
    const Index channel = head * head_width_;
    for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
      const Index key = chunk * kKeysAtOnce, keys = std::min(kKeysAtOnce, key_count_ - key);
      keys_[chunk].assign(matrix_of(panels.keys.from(channel, key), head_width_, keys).transposed(), bf16_);
      values_[chunk].assign(matrix_of(panels.values.from(channel, key), head_width_, keys), bf16_);
    }
    const float* bias = bias_.exists() ? bias_.copy(group.query_columns, head) + first : nullptr;
    for (Index query = 0; query < count; query += kTileColumns) {
      attend_block(panels.queries.from(channel, query), std::min(kTileColumns, count - query),
                   bias ? bias + query : nullptr, panels.out.from(channel, query),
                   panels.log_totals.data ? panels.log_totals.row(head) + query : nullptr);
    }
  }
}

void GroupAttention::attend_block(Panel queries, Index count, const float* bias, Panel out, float* log_totals) {
  scale_rows(queries, head_width_, count, scale_, scaled_queries_);
  RunningSoftmax softmax[kTileVectors];
  for (Index key = 0, chunk = 0; key < key_count_; key += kKeysAtOnce, ++chunk) {
    multiply(keys_[chunk], scaled_queries_, count, scores_, bias_addends(bias, key_offsets_, key));
    for (Index query = 0; query < count; query += kLanes) {
      const Floats shrinkage = softmax[query / kLanes].add(scores_.from(0, query), keys_[chunk].matrix.rows);
      for (Index channel = 0; chunk > 0 && channel < head_width_; ++channel) sums_(channel, query) *= shrinkage;
    }
    multiply(values_[chunk], scores_, count, sums_, {nullptr, chunk > 0 ? Panel(sums_) : Panel{}});
  }
  for (Index query = 0; query < count; query += kLanes) {
    const RunningSoftmax& finished = softmax[query / kLanes];
    const Floats share = 1.0f / finished.total;
    for (Index channel = 0; channel < head_width_; ++channel) out(channel, query) = sums_(channel, query) * share;
    for (int lane = 0; log_totals && lane < kLanes; ++lane) {
      log_totals[query + lane] = finished.peak[lane] + std::log2(finished.total[lane]);
    }
  }
}
