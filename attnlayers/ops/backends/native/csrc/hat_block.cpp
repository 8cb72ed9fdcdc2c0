// A HAB or an OCAB, one window at a time, so that only the block's input and output pass through main memory:
//
//   x = x + proj(attention(qkv(norm(x)))) + gate convolved
//   x = x + fc2(GELU(fc1(norm(x))))
//
// `convolved` is the result of the CAB's convolutions, and `gate` its factor for each sample and channel.
//
// An attention layer alone has no norm, residual or second line. If its heads have different neighbourhoods, as in
// MLAW, each run of heads takes a call. All but the last leave their heads' outputs in `out`, and the last projects
// them all.
#include "attention.h"
#include "kernels.h"
#include "modules.h"

namespace {

struct HatBlock {
  explicit HatBlock(const Call& call)
      : channels(call.integer("channels")),
        hidden(call.integer("hidden")),
        heads(call.integer("heads")),
        first_channel(call.integer("first_channel")),
        own_channels(heads * call.integer("head_width")),
        is_block(call.has("norm.weight")),
        input(call, "x", channels),
        output(call, "out", channels),
        convolved(call.has("convolved") ? Maps(call, "convolved", channels) : Maps()),
        gate(call.has("gate") ? call.floats("gate", call.integer("batch") * channels) : nullptr),
        windows(call),
        bias(call, "attention.bias_table", windows, heads),
        query(call, "attention.qkv", channels, own_channels, call.bf16, first_channel),
        key(call, "attention.qkv", channels, own_channels, call.bf16, channels + first_channel),
        value(call, "attention.qkv", channels, own_channels, call.bf16, 2 * channels + first_channel) {
    if (is_block) norm = LayerNorm(call, "norm", channels);
    if (is_last()) proj = Linear(call, "attention.proj", channels, channels, call.bf16);
    if (hidden == 0) return;
    mlp_norm = LayerNorm(call, "feed_forward.norm", channels);
    fc1 = Linear(call, "feed_forward.mlp.fc1", channels, hidden, call.bf16);
    fc2 = Linear(call, "feed_forward.mlp.fc2", hidden, channels, call.bf16);
  }

  bool is_last() const { return first_channel + own_channels == channels; }

  Index channels, hidden, heads;
  Index first_channel, own_channels;  // of this call's heads
  bool is_block;                      // whether it has the norm and the residual
  Maps input, output, convolved;
  const float* gate;
  Neighbourhood windows;
  BiasTable bias;
  LayerNorm norm, mlp_norm;
  Linear query, key, value, proj, fc1, fc2;
};

constexpr Index kPixelsAtOnce = 64;  // in the steps that treat each pixel alone

class Worker {
 public:
  Worker(const HatBlock& block, bool bf16)
      : block_(block),
        channels_(block.channels),
        attention_(Heads::sharing(block.own_channels, block.heads), block.bias, block.windows.most_queries(), bf16),
        queries_(channels_, block.windows.most_queries()),
        keys_and_values_(2 * block.own_channels, block.windows.most_keys()),
        residual_(channels_, kPixelsAtOnce),
        narrow_(channels_, kPixelsAtOnce),
        wide_(block.hidden, kPixelsAtOnce) {}

  void run(Index window) {
    block_.windows.fill(window, group_);
    const Index queries = group_.queries.size(), keys = group_.keys.size();
    const bool overlapping = block_.windows.overlapping;
    const Panel own = queries_.from(block_.first_channel), values = keys_and_values_.from(block_.own_channels);
    for (Index first = 0; first < keys; first += kPixelsAtOnce) {
      const Index count = normalise(group_.keys, first);
      block_.key.apply(narrow_, count, keys_and_values_.from(0, first));
      block_.value.apply(narrow_, count, values.from(0, first));
      if (!overlapping) block_.query.apply(narrow_, count, own.from(0, first));
    }
    for (Index first = 0; overlapping && first < queries; first += kPixelsAtOnce) {
      block_.query.apply(narrow_, normalise(group_.queries, first), own.from(0, first));
    }
    for (Index key = 0; key < keys; ++key) {  // keys and values outside the map are zero
      for (Index row = 0; group_.keys[key] < 0 && row < 2 * block_.own_channels; ++row)
        keys_and_values_.row(row)[key] = 0;
    }
    attention_.attend(group_, 0, queries, {own, keys_and_values_, values, own});
    const Index* positions = group_.queries.data();
    if (!block_.is_last()) {
      return store_tokens(own, queries, block_.own_channels,
                          block_.output.tokens(group_.sample, 0, block_.first_channel).at(positions));
    }
    if (block_.first_channel > 0)
      load_tokens(block_.output.tokens(group_.sample).at(positions), queries, block_.first_channel, queries_);
    for (Index first = 0; first < queries; first += kPixelsAtOnce)
      finish(first, std::min(kPixelsAtOnce, queries - first));
  }

 private:
  // Fills narrow_ with the normalised input at the next positions, and returns their number.
  Index normalise(const std::vector<Index>& positions, Index first) const {
    const Index count = std::min(kPixelsAtOnce, Index(positions.size()) - first);
    load_tokens(block_.input.tokens(group_.sample).at(positions.data() + first), count, channels_, narrow_);
    if (block_.is_block) block_.norm.apply(narrow_, count, narrow_);
    return count;
  }

  // All that follows the attention.
  void finish(Index first, Index count) const {
    const Index* positions = group_.queries.data() + first;
    const Panel residual = residual_, narrow = narrow_;
    if (block_.is_block) load_tokens(block_.input.tokens(group_.sample).at(positions), count, channels_, residual);
    block_.proj.apply(queries_.from(0, first), count, residual, block_.is_block ? residual : Panel{});
    if (block_.gate) {
      load_tokens(block_.convolved.tokens(group_.sample).at(positions), count, channels_, narrow);
      for (Index channel = 0; channel < channels_; ++channel) {
        const float gate = block_.gate[group_.sample * channels_ + channel];
        for (Index pixel = 0; pixel < count; pixel += kLanes) residual(channel, pixel) += gate * narrow(channel, pixel);
      }
    }
    if (block_.hidden > 0) {
      block_.mlp_norm.apply(residual, count, narrow);
      block_.fc1.apply(narrow, count, wide_);
      apply_gelu(wide_, block_.hidden, count, wide_);
      block_.fc2.apply(wide_, count, residual, residual);
    }
    store_tokens(residual, count, channels_, block_.output.tokens(group_.sample).at(positions));
  }

  const HatBlock& block_;
  const Index channels_;
  GroupAttention attention_;
  Group group_;
  Buffer queries_, keys_and_values_, residual_, narrow_, wide_;
};

}  // namespace

void hat_block(const Call& call) {
  const HatBlock block(call);
  Tasks windows(call, call.integer("batch") * block.windows.groups_per_sample());
  call.run([&](int) {
    Worker worker(block, call.bf16);
    for (Index window; windows.take(window);) worker.run(window);
  });
}
