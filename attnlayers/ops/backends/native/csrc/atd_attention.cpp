// The three attentions of an ATDLayer. The categories are known only after the first pass, so there are two.
#include <array>
#include <numeric>

#include "attention.h"
#include "kernels.h"
#include "modules.h"

namespace {

// TDCA, with the dictionary's keys and values already made. The keys have unit length, times their temperature.
class DictionaryAttention {
 public:
  DictionaryAttention(const Call& call, Index channels, Index most_pixels)
      : call_(call),
        channels_(channels),
        entries_(call.integer("entries")),
        reduced_(call.integer("reduced")),
        query_(call, "tdca.query", channels, reduced_, false),  // bfloat16 would tie many entries for the argmax
        keys_(call.floats("dictionary_keys", call.integer("batch") * entries_ * reduced_)),
        values_(call.floats("dictionary_values", call.integer("batch") * entries_ * channels)),
        similarity_map_(call.has("similarity") ? Maps(call, "similarity", entries_) : Maps()),
        map_pixels_(call.integer("height") * call.integer("width")),
        labels_(call.has("labels") ? call.integers("labels", call.integer("batch") * map_pixels_) : nullptr),
        queries_(reduced_, most_pixels),
        similarity_(entries_, most_pixels) {}

  // Adds what the group's pixels retrieve to `residual`, and stores their similarities and categories. Each of
  // its three products can fetch some upcoming memory.
  void attend(const Group& group, Panel normalised, Panel residual, std::array<Upcoming, 3> upcoming = {}) {
    const Index pixels = group.queries.size();
    query_.apply(normalised, pixels, queries_, {}, upcoming[0]);
    scale_to_length(queries_, reduced_, pixels, kLog2OfE, queries_);
    const Matrix keys = {keys_ + group.sample * entries_ * reduced_, entries_, reduced_, reduced_, 1};
    multiply(Factor(keys, false), queries_, pixels, similarity_, {}, upcoming[1]);
    for (Index pixel = 0; pixel < pixels; pixel += kLanes) {
      const Integers labels = softmax_and_argmax(similarity_.from(0, pixel));
      for (Index lane = 0; labels_ && lane < std::min<Index>(kLanes, pixels - pixel); ++lane) {
        labels_[group.sample * map_pixels_ + group.queries[pixel + lane]] = labels[lane];
      }
    }
    const Matrix values = {values_ + group.sample * entries_ * channels_, entries_, channels_, channels_, 1};
    transposed_values_.assign(values.transposed(), call_.bf16);
    multiply_add(transposed_values_, similarity_, pixels, residual, upcoming[2]);
    if (similarity_map_.data) {
      store_tokens(similarity_, pixels, entries_, similarity_map_.tokens(group.sample).at(group.queries.data()));
    }
  }

 private:
  // For one vector of pixels, in place. Of equal scores, the first wins.
  Integers softmax_and_argmax(Panel scores) const {
    const Floats peak = highest(scores, entries_, scores(0, 0));
    Integers labels{};
    for (std::int32_t entry = entries_ - 1; labels_ && entry >= 0; --entry) {
      labels = scores(entry, 0) == peak ? Integers{} + entry : labels;
    }
    const Floats share = 1.0f / exponentiate(scores, entries_, peak);
    for (Index entry = 0, count = entries_; entry < count; ++entry) scores(entry, 0) *= share;
    return labels;
  }

  const Call& call_;
  const Index channels_, entries_, reduced_;
  const Linear query_;
  const float *keys_, *values_;
  const Maps similarity_map_;
  const Index map_pixels_;
  Index* const labels_;
  Factor transposed_values_;
  Buffer queries_, similarity_;
};

AttentionPanels split_qkv(Panel qkv, Index channels) { return {qkv, qkv.from(channels), qkv.from(2 * channels), qkv}; }

}  // namespace

// out = TDCA(x), for that layer alone.
void atd_dictionary(const Call& call) {
  constexpr Index kPixelsAtOnce = 64;
  const Index channels = call.integer("channels"), pixels = call.integer("height") * call.integer("width");
  const Index runs = divide_up(pixels, kPixelsAtOnce);
  const Maps input(call, "x", channels), output(call, "out", channels),
      similarity(call, "similarity", call.integer("entries"));
  Tasks tasks(call, call.integer("batch") * runs);
  call.run([&](int) {
    DictionaryAttention dictionary(call, channels, kPixelsAtOnce);
    const Buffer values(channels, kPixelsAtOnce), retrieved(channels, kPixelsAtOnce);
    Group group;
    for (Index task; tasks.take(task);) {
      const Index first = task % runs * kPixelsAtOnce, count = std::min(kPixelsAtOnce, pixels - first);
      group.sample = task / runs;
      group.queries.resize(count);
      std::iota(group.queries.begin(), group.queries.end(), first);
      load_tokens(input.tokens(group.sample, first), count, channels, values);
      retrieved.clear();
      const auto upcoming = [&](const Maps& maps) {
        return Upcoming{maps.tokens(group.sample, first).data, count * maps.token_step};
      };
      const Upcoming next_input = {upcoming(input).data + count * input.token_step, upcoming(input).floats};
      dictionary.attend(group, values, retrieved, {upcoming(similarity), upcoming(output), next_input});
      store_tokens(retrieved, count, channels, output.tokens(group.sample, first));
    }
  });
}

// out = x + WindowAttention(qkv) + TDCA(norm(x)), with qkv = Linear(norm(x)), which is stored for the second pass.
void atd_windows(const Call& call) {
  const Index channels = call.integer("channels"), heads = call.integer("heads");
  const Maps input(call, "x", channels), output(call, "out", channels),
      qkv_map = call.has("qkv") ? Maps(call, "qkv", 3 * channels) : Maps();
  const Neighbourhood windows(call);
  const BiasTable bias(call, "window.bias_table", windows, heads);
  const LayerNorm norm(call, "norm", channels);
  const Linear to_qkv(call, "qkv", channels, 3 * channels, call.bf16),
      proj(call, "window.proj", channels, channels, call.bf16);
  const Index most_pixels = windows.most_queries();

  Tasks tasks(call, call.integer("batch") * windows.groups_per_sample());
  call.run([&](int) {
    GroupAttention attention(Heads::sharing(channels, heads), bias, most_pixels, call.bf16);
    const auto dictionary =
        call.has("entries") ? std::make_unique<DictionaryAttention>(call, channels, most_pixels) : nullptr;
    const Buffer residual(channels, most_pixels), normalised(channels, most_pixels), qkv(3 * channels, most_pixels);
    Group group;
    for (Index task; tasks.take(task);) {
      windows.fill(task, group);
      const Index pixels = group.queries.size();
      const auto own = [&](const Maps& maps) { return maps.tokens(group.sample).at(group.queries.data()); };
      load_tokens(own(input), pixels, channels, residual);
      norm.apply(residual, pixels, normalised);
      if (dictionary) dictionary->attend(group, normalised, residual);
      to_qkv.apply(normalised, pixels, qkv);
      if (qkv_map.data) store_tokens(qkv, pixels, 3 * channels, own(qkv_map));
      attention.attend(group, 0, pixels, split_qkv(qkv, channels));
      proj.apply(qkv, pixels, residual, residual);
      store_tokens(residual, pixels, channels, own(output));
    }
  });
}

// out += ACMSA(qkv).
void atd_categories(const Call& call) {
  const Index channels = call.integer("channels"), heads = call.integer("heads");
  const Maps output(call, "out", channels), qkv_map(call, "qkv", 3 * channels);
  const Neighbourhood categories(call);
  const BiasTable no_bias(call, "no table", categories, heads);
  const Linear proj(call, "acmsa.proj", channels, channels, call.bf16);

  Tasks tasks(call, call.integer("batch") * categories.groups_per_sample());
  call.run([&](int) {
    GroupAttention attention({heads, channels / heads, channels / heads, call.real("temperature")}, no_bias,
                             categories.most_queries(), call.bf16);
    const Buffer residual(channels, categories.most_queries()), qkv(3 * channels, categories.most_keys());
    Group group;
    for (Index task; tasks.take(task);) {
      categories.fill(task, group);
      const Index pixels = group.queries.size();  // these are also the first keys
      const Tokens own = output.tokens(group.sample).at(group.queries.data());
      load_tokens(qkv_map.tokens(group.sample).at(group.keys.data()), group.keys.size(), 3 * channels, qkv);
      attention.attend(group, 0, pixels, split_qkv(qkv, channels));
      load_tokens(own, pixels, channels, residual);
      proj.apply(qkv, pixels, residual, residual);
      store_tokens(residual, pixels, channels, own);
    }
  });
}
