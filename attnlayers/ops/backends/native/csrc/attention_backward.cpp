// The backward pass of ops.attention. It computes each block of weights again from the forward pass's log totals.
//
// Groups may share keys, so a task is one head of one sample, and it sums over the groups in their order.
#include "attention.h"
#include "kernels.h"

namespace {

constexpr Index kQueriesAtOnce = 64, kKeysAtOnce = 96;

class Worker {
 public:
  Worker(const Call& call, const Neighbourhood& neighbourhood, const BiasTable& table)
      : call_(call),
        neighbourhood_(neighbourhood),
        table_(table),
        key_width_(call.integer("key_width")),
        value_width_(call.integer("value_width")),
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
        bias_(table, 1, neighbourhood.most_queries()),
        bias_sums_(1, table.exists() ? bias_.size() : 0),
        keys_(key_width_, neighbourhood.most_keys()),
        values_(value_width_, neighbourhood.most_keys()),
        key_sums_(neighbourhood.most_keys(), key_width_),
        value_sums_(neighbourhood.most_keys(), value_width_),
        queries_(key_width_, kQueriesAtOnce),
        outputs_(value_width_, kQueriesAtOnce),
        slopes_(value_width_, kQueriesAtOnce),
        query_sums_(key_width_, kQueriesAtOnce),
        query_tokens_(kQueriesAtOnce, key_width_),
        slope_tokens_(kQueriesAtOnce, value_width_),
        totals_(1, kQueriesAtOnce),
        weights_(kKeysAtOnce, kQueriesAtOnce),
        score_gradients_(kKeysAtOnce, kQueriesAtOnce) {
    bias_sums_.clear();
    totals_.clear();
  }

  void run(Index sample, Index head) {
    head_ = head;
    for (Index number = 0; number < neighbourhood_.groups_per_sample(); ++number) {
      neighbourhood_.fill(sample * neighbourhood_.groups_per_sample() + number, group_);
      if (!bias_.serves(group_, 0, head)) {
        if (number > 0) move_bias_sums_to_table();
        bias_.lay_out(group_, 0, head);
      }
      bias_.find_keys(group_);
      through_group();
    }
    move_bias_sums_to_table();
  }

 private:
  // This head's part of the tokens at these positions.
  Tokens own(const Maps& maps, Index width, const Index* positions) const {
    return maps.tokens(group_.sample, 0, head_ * width).at(positions);
  }

  void through_group() {
    const Index keys = group_.keys.size(), queries = group_.queries.size();
    const Index* positions = group_.keys.data();
    load_tokens(own(k_, key_width_, positions), keys, key_width_, keys_);
    load_tokens(own(v_, value_width_, positions), keys, value_width_, values_);
    key_sums_.clear();
    value_sums_.clear();
    for (Index first = 0; first < queries; first += kQueriesAtOnce) {
      through_queries(first, std::min(kQueriesAtOnce, queries - first));
    }
    for (Index key = 0; key < keys; ++key) {
      if (positions[key] < 0) continue;
      add_to_token(key_sums_.row(key), key_width_, own(k_gradient_, key_width_, positions).token(key));
      add_to_token(value_sums_.row(key), value_width_, own(v_gradient_, value_width_, positions).token(key));
    }
  }

  // A "slope" is the gradient of the output.
  void through_queries(Index first, Index count) {
    const Index* positions = group_.queries.data() + first;
    load_tokens(own(q_, key_width_, positions), count, key_width_, queries_);
    load_tokens(own(out_, value_width_, positions), count, value_width_, outputs_);
    load_tokens(own(out_gradient_, value_width_, positions), count, value_width_, slopes_);
    for (Index query = 0; query < count; ++query) {  // an empty place has no weights
      totals_.data[query] = positions[query] < 0 ? kInfinity : *own(log_totals_, 1, positions).token(query);
    }
    scale_rows(queries_, key_width_, count, scale_, queries_);
    transpose(queries_, key_width_, count, query_tokens_);
    transpose(slopes_, value_width_, count, slope_tokens_);
    scale_rows(queries_, key_width_, count, kLog2OfE, queries_);

    Floats mean_slopes[kQueriesAtOnce / kLanes];  // the weighted mean of the gradients of a query's weights
    for (Index query = 0; query < count; query += kLanes) {
      mean_slopes[query / kLanes] =
          sum_of(value_width_, [&](Index channel) { return outputs_(channel, query) * slopes_(channel, query); });
    }

    query_sums_.clear();
    for (Index key = 0; key < Index(group_.keys.size()); key += kKeysAtOnce) {
      const Index keys = std::min(kKeysAtOnce, Index(group_.keys.size()) - key);
      const Matrix key_chunk = matrix_of(keys_.from(0, key), key_width_, keys);
      const Matrix value_chunk = matrix_of(values_.from(0, key), value_width_, keys);
      multiply(factor(key_chunk.transposed()), queries_, count, weights_, bias_.addends(0, first, key));
      multiply(factor(value_chunk.transposed()), slopes_, count, score_gradients_);
      through_softmax(keys, count, mean_slopes);
      if (table_.exists()) add_to_bias_sums(key, keys, first, count);
      multiply_add(factor(key_chunk), score_gradients_, count, query_sums_);
      multiply_add(factor(matrix_of(score_gradients_, keys, count)), query_tokens_, key_width_, key_sums_.from(key));
      multiply_add(factor(matrix_of(weights_, keys, count)), slope_tokens_, value_width_, value_sums_.from(key));
    }
    scale_rows(query_sums_, key_width_, count, scale_, query_sums_);
    store_tokens(query_sums_, count, key_width_, own(q_gradient_, key_width_, positions));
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

  void add_to_bias_sums(Index first_key, Index keys, Index first_query, Index count) const {
    for (Index key = 0; key < keys; ++key) {
      const Panel sums = bias_sums_.from(0, bias_.start_of_key(first_key + key) + first_query);
      for (Index query = 0; query < count; query += kLanes) sums(0, query) += score_gradients_(key, query);
    }
  }

  void move_bias_sums_to_table() const {
    if (!table_.exists()) return;
    float* gradient = call_.floats("table.gradient") + (group_.sample * call_.integer("heads") + head_) * table_.rows();
    bias_.for_each_value([gradient, sums = bias_sums_.data](Index place, Index row) {
      if (row >= 0) gradient[row] += sums[place];
    });
    bias_sums_.clear();
  }

  // The result is valid until the next call.
  const Factor& factor(Matrix matrix) {
    factor_.assign(matrix, call_.bf16);
    return factor_;
  }

  const Call& call_;
  const Neighbourhood& neighbourhood_;
  const BiasTable& table_;
  const Index key_width_, value_width_;
  const float scale_;
  const Maps q_, k_, v_, out_, log_totals_, out_gradient_, q_gradient_, k_gradient_, v_gradient_;
  Index head_ = 0;
  Group group_;
  GroupBias bias_;
  Buffer bias_sums_;  // the gradient of the bias as it is laid out now
  Factor factor_;
  Buffer keys_, values_, key_sums_, value_sums_;                                           // of a group
  Buffer queries_, outputs_, slopes_, query_sums_, query_tokens_, slope_tokens_, totals_;  // of a block of queries
  Buffer weights_, score_gradients_;  // of that block and a chunk of keys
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
