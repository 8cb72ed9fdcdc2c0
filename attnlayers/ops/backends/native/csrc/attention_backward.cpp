// The backward pass of ops.attention. It computes each block of weights again from the forward pass's log totals.
//
// The workers share out blocks of queries, in the order of samples, heads and groups. Several blocks can add to the
// gradient of one key. So a worker whose share starts within a head keeps its sums for that head apart, and they are
// added afterwards, in the order of the workers.
#include "attention.h"
#include "kernels.h"

namespace {

constexpr Index kQueriesAtOnce = 64, kKeysAtOnce = 96;

// The blocks of queries of one sample.
struct Blocks {
  Blocks(const Neighbourhood& neighbourhood, Index heads) {
    for (Index group = 0; group < neighbourhood.groups_per_sample(); ++group) {
      first_of_group.push_back(for_each_head);
      for_each_head += divide_up(neighbourhood.size_of(group).queries, kQueriesAtOnce);
    }
    first_of_group.push_back(for_each_head);
    for (Index group = 0; group < heads * neighbourhood.groups_per_sample(); ++group) {
      const auto [queries, keys] = neighbourhood.size_of(group % neighbourhood.groups_per_sample());
      for (Index first = 0; first < queries; first += kQueriesAtOnce) {
        pairs_before.push_back(pairs_before.back() + std::min(kQueriesAtOnce, queries - first) * keys);
      }
    }
  }

  Index group_of(Index block) const {
    return std::upper_bound(first_of_group.begin(), first_of_group.end(), block) - first_of_group.begin() - 1;
  }

  Index for_each_head = 0;
  std::vector<Index> first_of_group, pairs_before = {0};
};

// One worker's sums for one head of one sample. It has room only for the keys that the worker meets.
struct SumsApart {
  float* token(Index position, Index width) {
    if (starts[position] < 0) {
      starts[position] = sums.size();
      sums.resize(sums.size() + width);
    }
    return &sums[starts[position]];
  }

  Index sample = -1, head = 0;
  std::vector<Index> starts;  // for each position, where its sums start, or -1
  std::vector<float> sums;    // the gradient of a key, then that of its value
};

class Worker {
 public:
  Worker(const Call& call, const Neighbourhood& neighbourhood, const BiasTable& table, int number)
      : call_(call),
        neighbourhood_(neighbourhood),
        table_(table),
        heads_(call.integer("heads")),
        key_width_(call.integer("key_width")),
        value_width_(call.integer("value_width")),
        scale_(call.real("scale")),
        q_(call, "q", heads_ * key_width_),
        k_(call, "k", heads_ * key_width_, neighbourhood.key_pixels()),
        v_(call, "v", heads_ * value_width_, neighbourhood.key_pixels()),
        out_(call, "out", heads_ * value_width_),
        log_totals_(call, "log_totals", heads_),
        out_gradient_(call, "out.gradient", heads_ * value_width_),
        q_gradient_(call, "q.gradient", heads_ * key_width_),
        k_gradient_(call, "k.gradient", heads_ * key_width_, neighbourhood.key_pixels()),
        v_gradient_(call, "v.gradient", heads_ * value_width_, neighbourhood.key_pixels()),
        table_gradient_(call.floats("table.gradient", call.threads * heads_ * table.rows()) +
                        number * heads_ * table.rows()),
        bias_(table, 1, neighbourhood.most_queries()),
        bias_sums_(1, table.exists() ? bias_.size() : 0),
        keys_(neighbourhood.most_keys(), key_width_),
        values_(neighbourhood.most_keys(), value_width_),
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
  }

  void run(const Blocks& blocks, Share share) {
    for (head_ = share.first / blocks.for_each_head; head_ * blocks.for_each_head < share.last; ++head_) {
      const Index first = share.first - head_ * blocks.for_each_head, last = share.last - head_ * blocks.for_each_head;
      keeps_apart_ = first > 0;
      if (keeps_apart_) apart_ = {share.sample, head_, std::vector<Index>(neighbourhood_.key_pixels(), -1), {}};
      through_head(blocks, share.sample, std::max<Index>(first, 0), std::min(last, blocks.for_each_head));
    }
  }

  // Adds what this worker has kept apart for some positions of a sample, if anything.
  void add_sums_kept_apart(Share positions) const {
    const Index sample = positions.sample;
    for (Index position = positions.first; sample == apart_.sample && position < positions.last; ++position) {
      if (apart_.starts[position] < 0) continue;
      const float* sums = &apart_.sums[apart_.starts[position]];
      add_to_token(sums, key_width_, k_gradient_.tokens(sample, position, apart_.head * key_width_).data);
      add_to_token(sums + key_width_, value_width_,
                   v_gradient_.tokens(sample, position, apart_.head * value_width_).data);
    }
  }

 private:
  // This head's part of the tokens at these positions.
  Tokens own(const Maps& maps, Index width, const Index* positions) const {
    return maps.tokens(group_.sample, 0, head_ * width).at(positions);
  }

  void through_head(const Blocks& blocks, Index sample, Index first_block, Index last_block) {
    const Index first = blocks.group_of(first_block), last = blocks.group_of(last_block - 1);
    for (Index number = first; number <= last; ++number) {
      neighbourhood_.fill(sample * neighbourhood_.groups_per_sample() + number, group_);
      if (!bias_.serves(group_, 0, head_)) {
        if (number > first) move_bias_sums_to_table();
        bias_.lay_out(group_, 0, head_);
      }
      bias_.find_keys(group_);
      const auto first_query = [&](Index block) {
        return std::clamp<Index>((block - blocks.first_of_group[number]) * kQueriesAtOnce, 0, group_.queries.size());
      };
      through_group(first_query(first_block), first_query(last_block));
    }
    move_bias_sums_to_table();
  }

  void through_group(Index first_query, Index last_query) {
    if (first_query == last_query) return;
    const Index keys = group_.keys.size();
    const Index* positions = group_.keys.data();
    copy_tokens(own(k_, key_width_, positions), keys, key_width_, keys_);
    copy_tokens(own(v_, value_width_, positions), keys, value_width_, values_);
    for (Index first = first_query; first < last_query; first += kQueriesAtOnce) {
      through_queries(first, std::min(kQueriesAtOnce, last_query - first), first > first_query);
    }
    add_to_gradient(key_sums_, key_width_, own(k_gradient_, key_width_, positions), 0);
    add_to_gradient(value_sums_, value_width_, own(v_gradient_, value_width_, positions), key_width_);
  }

  void add_to_gradient(Panel sums, Index width, Tokens gradient, Index start_if_apart) {
    for (Index key = 0, keys = group_.keys.size(); key < keys; ++key) {
      const Index position = gradient.position(key);
      if (position < 0) continue;
      float* target =
          keeps_apart_ ? apart_.token(position, key_width_ + value_width_) + start_if_apart : gradient.token(key);
      add_to_token(sums.row(key), width, target);
    }
  }

  // A "slope" is the gradient of the output.
  void through_queries(Index first, Index count, bool adds_to_sums) {
    const Index* positions = group_.queries.data() + first;
    copy_tokens(own(q_, key_width_, positions), count, key_width_, query_tokens_);
    load_tokens(own(out_, value_width_, positions), count, value_width_, outputs_);
    copy_tokens(own(out_gradient_, value_width_, positions), count, value_width_, slope_tokens_);
    std::fill(totals_.data + count, totals_.data + kQueriesAtOnce, kInfinity);
    for (Index query = 0; query < count; ++query) {  // an empty place has no weights
      totals_.data[query] = positions[query] < 0 ? kInfinity : *own(log_totals_, 1, positions).token(query);
    }
    scale_rows(query_tokens_, count, key_width_, scale_, query_tokens_);
    transpose(query_tokens_, count, key_width_, queries_);
    transpose(slope_tokens_, count, value_width_, slopes_);
    scale_rows(queries_, key_width_, count, kLog2OfE, queries_);

    Floats mean_slopes[kQueriesAtOnce / kLanes];  // the weighted mean of the gradients of a query's weights
    for (Index query = 0; query < count; query += kLanes) {
      mean_slopes[query / kLanes] =
          sum_of(value_width_, [&](Index channel) { return outputs_(channel, query) * slopes_(channel, query); });
    }

    query_sums_.clear();
    for (Index key = 0; key < Index(group_.keys.size()); key += kKeysAtOnce) {
      const Index keys = std::min(kKeysAtOnce, Index(group_.keys.size()) - key);
      const Matrix key_chunk = matrix_of(keys_.from(key), keys, key_width_);
      const Matrix value_chunk = matrix_of(values_.from(key), keys, value_width_);
      multiply(factor(key_chunk), queries_, count, weights_, bias_.addends(0, first, key));
      multiply(factor(value_chunk), slopes_, count, score_gradients_);
      through_softmax(key, keys, first, count, mean_slopes);
      multiply_add(factor(key_chunk.transposed()), score_gradients_, count, query_sums_);
      const auto sum_over_queries = [&](Panel pairs, Panel tokens, Index width, Panel sums) {
        multiply(factor(matrix_of(pairs, keys, count)), tokens, width, sums, {nullptr, adds_to_sums ? sums : Panel{}});
      };
      sum_over_queries(score_gradients_, query_tokens_, key_width_, key_sums_.from(key));
      sum_over_queries(weights_, slope_tokens_, value_width_, value_sums_.from(key));
    }
    scale_rows(query_sums_, key_width_, count, scale_, query_sums_);
    store_tokens(query_sums_, count, key_width_, own(q_gradient_, key_width_, positions));
  }

  // Turns scores into weights, and the weights' gradients into the scores', which are also the bias's.
  void through_softmax(Index first_key, Index keys, Index first_query, Index count, const Floats* mean_slopes) {
    for (Index query = 0; query < count; query += kLanes) {
      const Panel weights = weights_.from(0, query), gradients = score_gradients_.from(0, query);
      const Floats total = totals_(0, query), mean_slope = mean_slopes[query / kLanes];
      const Panel sums = table_.exists() ? bias_sums_.from(0, first_query + query) : Panel{};
      const Index* starts = sums.data ? bias_.key_starts() + first_key : nullptr;
      const auto read = [=](Index key) { return weights(key, 0) - total; };
      for_each_bundle(keys, read, [=](Index first, auto exponents) {
        const auto bundle = softmax_weights(exponents);
        UNROLLED for (int part = 0; part < bundle.kSize; ++part) {
          const Index key = first + part;
          const Floats gradient = bundle[part] * (gradients(key, 0) - mean_slope);
          weights(key, 0) = bundle[part];
          gradients(key, 0) = gradient;
          if (starts) sums(0, starts[key]) += gradient;
        }
      });
    }
  }

  void move_bias_sums_to_table() const {
    if (!table_.exists()) return;
    float* gradient = table_gradient_ + head_ * table_.rows();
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
  const Index heads_, key_width_, value_width_;
  const float scale_;
  const Maps q_, k_, v_, out_, log_totals_, out_gradient_, q_gradient_, k_gradient_, v_gradient_;
  float* const table_gradient_;  // this worker's own, with a row for each head
  Index head_ = 0;
  bool keeps_apart_ = false;
  SumsApart apart_;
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
  const Blocks blocks(neighbourhood, heads);
  WorkerStates<Worker> workers(call, [&](int number) { return Worker(call, neighbourhood, bias, number); });
  for_each_team(call, [&](Team& team) {
    team.share(blocks.pairs_before, [&](Share share) { workers[share].run(blocks, share); });
    if (team.size == 1) return;
    team.share(neighbourhood.key_pixels(), [&](Share positions) {
      workers.for_each([&](const Worker& worker) { worker.add_sums_kept_apart(positions); });
    });
  });
}
