// The backward pass of ops.attention. It computes each block of weights again from the forward pass's log totals.
//
// Groups may share keys, so a task is one head of one sample, and it sums over the groups in their order.
#include "attention.h"
#include "kernels.h"

namespace {

constexpr Index kQueriesAtOnce = 64, kKeysAtOnce = 96;

class Worker {
 public:
  Worker(const Call& call, const Neighbourhood& neighbourhood, const BiasTable& bias)
      : call_(call),
        neighbourhood_(neighbourhood),
        bias_(bias),
        width_(call.integer("head_width")),
        scale_(call.real("scale")),
        q_(call, "q"),
        k_(call, "k"),
        v_(call, "v"),
        out_(call, "out"),
        log_totals_(call, "log_totals"),
        out_gradient_(call, "out.gradient"),
        q_gradient_(call, "q.gradient"),
        k_gradient_(call, "k.gradient"),
        v_gradient_(call, "v.gradient"),
        keys_(width_, neighbourhood.most_keys()),
        values_(width_, neighbourhood.most_keys()),
        key_sums_(neighbourhood.most_keys(), width_),
        value_sums_(neighbourhood.most_keys(), width_),
        queries_(width_, kQueriesAtOnce),
        slopes_(width_, kQueriesAtOnce),
        query_sums_(width_, kQueriesAtOnce),
        query_tokens_(kQueriesAtOnce, width_),
        slope_tokens_(kQueriesAtOnce, width_),
        totals_(1, kQueriesAtOnce),
        weights_(kKeysAtOnce, kQueriesAtOnce),
        score_gradients_(kKeysAtOnce, kQueriesAtOnce) {
    if (!bias.exists()) return;
    for (const Index width : neighbourhood.tile_widths()) bias_sums_[width] = Buffer(1, bias.copy_size(width));
  }

  void run(Index sample, Index head) {
    head_ = head;
    for (const auto& [width, sums] : bias_sums_) sums.clear();
    for (Index number = 0; number < neighbourhood_.groups_per_sample(); ++number) {
      neighbourhood_.fill(sample * neighbourhood_.groups_per_sample() + number, group_);
      through_group();
    }
    if (!bias_.exists()) return;
    float* table = call_.floats("table.gradient") + (sample * call_.integer("heads") + head) * bias_.table_rows();
    for (const auto& [width, sums] : bias_sums_) {
      bias_.for_each_value(width, [table, values = sums.data](Index place, Index row) { table[row] += values[place]; });
    }
  }

 private:
  Tokens own(const Maps& maps, const Index* positions) const {
    return maps.tokens(group_.sample, 0, head_ * width_).at(positions);
  }

  void through_group() {
    const Index keys = group_.keys.size(), queries = group_.queries.size();
    load_tokens(own(k_, group_.keys.data()), keys, width_, keys_);
    load_tokens(own(v_, group_.keys.data()), keys, width_, values_);
    if (bias_.exists()) bias_.find_keys(group_, key_offsets_);
    key_sums_.clear();
    value_sums_.clear();
    for (Index first = 0; first < queries; first += kQueriesAtOnce) {
      through_queries(first, std::min(kQueriesAtOnce, queries - first));
    }
    scale_rows(key_sums_, keys, width_, scale_, key_sums_);
    for (Index key = 0; key < keys; ++key) {
      if (group_.keys[key] < 0) continue;
      add_to_token(key_sums_.row(key), width_, own(k_gradient_, group_.keys.data()).token(key));
      add_to_token(value_sums_.row(key), width_, own(v_gradient_, group_.keys.data()).token(key));
    }
  }

  // A "slope" is the gradient of the output.
  void through_queries(Index first, Index count) {
    const Index* positions = group_.queries.data() + first;
    load_tokens(own(q_, positions), count, width_, queries_);
    load_tokens(own(out_gradient_, positions), count, width_, slopes_);
    load_tokens(log_totals_.tokens(group_.sample, 0, head_).at(positions), count, 1, totals_);
    transpose(queries_, width_, count, query_tokens_);
    transpose(slopes_, width_, count, slope_tokens_);
    scale_rows(queries_, width_, count, scale_ * kLog2OfE, queries_);

    Floats mean_slopes[kQueriesAtOnce / kLanes];  // the weighted mean of the gradients of a query's weights
    const Panel outputs = query_sums_;
    load_tokens(own(out_, positions), count, width_, outputs);
    for (Index query = 0; query < count; query += kLanes) {
      mean_slopes[query / kLanes] =
          sum_of(width_, [&](Index channel) { return outputs(channel, query) * slopes_(channel, query); });
    }

    query_sums_.clear();
    const float* bias = bias_.exists() ? bias_.copy(group_.query_columns, head_) + first : nullptr;
    for (Index key = 0; key < Index(group_.keys.size()); key += kKeysAtOnce) {
      const Index keys = std::min(kKeysAtOnce, Index(group_.keys.size()) - key);
      const Matrix key_chunk = matrix_of(keys_.from(0, key), width_, keys);
      multiply(factor(key_chunk.transposed()), queries_, count, weights_, bias_addends(bias, key_offsets_, key));
      multiply(factor(matrix_of(values_.from(0, key), width_, keys).transposed()), slopes_, count, score_gradients_);
      through_softmax(keys, count, mean_slopes);
      if (bias) add_to_bias(key, keys, first, count);
      multiply_add(factor(key_chunk), score_gradients_, count, query_sums_);
      multiply_add(factor(matrix_of(score_gradients_, keys, count)), query_tokens_, width_, key_sums_.from(key));
      multiply_add(factor(matrix_of(weights_, keys, count)), slope_tokens_, width_, value_sums_.from(key));
    }
    scale_rows(query_sums_, width_, count, scale_, query_sums_);
    store_tokens(query_sums_, count, width_, own(q_gradient_, positions));
  }

  // Turns scores into weights, and the weights' gradients into the scores'. Lanes without a query become zero.
  void through_softmax(Index keys, Index count, const Floats* mean_slopes) const {
    const Panel weights = weights_, gradients = score_gradients_;
    for (Index query = 0; query < count; query += kLanes) {
      const Floats total = totals_(0, query), mean_slope = mean_slopes[query / kLanes];
      const Integers present = first_lanes(count - query);
      for (Index key = 0; key < keys; ++key) {
        const Floats weight = keep(softmax_weight(weights(key, query) - total), present);
        weights(key, query) = weight;
        gradients(key, query) = weight * (gradients(key, query) - mean_slope);
      }
    }
  }

  void add_to_bias(Index first_key, Index keys, Index first_query, Index count) const {
    const Panel sums = bias_sums_.at(group_.query_columns).from(0, first_query);
    for (Index key = 0; key < keys; ++key) {
      for (Index query = 0; query < count; query += kLanes) {
        sums(0, key_offsets_[first_key + key] + query) += score_gradients_(key, query);
      }
    }
  }

  // The result is valid until the next call.
  const Factor& factor(Matrix matrix) {
    factor_.assign(matrix, call_.bf16);
    return factor_;
  }

  const Call& call_;
  const Neighbourhood& neighbourhood_;
  const BiasTable& bias_;
  const Index width_;
  const float scale_;
  const Maps q_, k_, v_, out_, log_totals_, out_gradient_, q_gradient_, k_gradient_, v_gradient_;
  Index head_ = 0;
  Group group_;
  std::vector<Index> key_offsets_;
  std::map<Index, Buffer> bias_sums_;  // laid out as the bias table's copies are
  Factor factor_;
  Buffer keys_, values_, key_sums_, value_sums_;                                 // of a group
  Buffer queries_, slopes_, query_sums_, query_tokens_, slope_tokens_, totals_;  // of a block of queries
  Buffer weights_, score_gradients_;                                             // of that block and a chunk of keys
};

}  // namespace

void attention_backward(const Call& call) {
  const Index heads = call.integer("heads");
  const Neighbourhood neighbourhood(call);
  const BiasTable bias(call, "table", neighbourhood, heads);
  Tasks tasks(call.integer("batch") * heads);
  call.run([&](int) {
    Index task;
    if (!tasks.take(task)) return;
    Worker worker(call, neighbourhood, bias);
    do {
      worker.run(task / heads, task % heads);
    } while (tasks.take(task));
  });
}
