// The backward pass of MLAAN's layers. Each stage needs the whole result of the one before it.
#include "gradients.h"
#include "kernels.h"
#include "mlaab.h"

namespace {

// The transposed weights, which carry a gradient from a linear map's output to its input.
struct Transposes {
  Transposes(const Mlaab& block, bool bf16)
      : expand(block.expand.weight.matrix.transposed(), bf16),
        reduce(block.reduce.weight.matrix.transposed(), bf16),
        query(block.query.weight.matrix.transposed(), bf16),
        key(block.key.weight.matrix.transposed(), bf16),
        proj(block.proj.weight.matrix.transposed(), bf16) {}

  Factor expand, reduce, query, key, proj;
};

// The rule for plain sums over tiles.
struct PlainSum {
  void start(const HeadTiles&, Panel) const {}

  void merge(const HeadTiles& tiles, Panel other, Panel lines) const {
    for (Index channel = 0; channel < channels; ++channel)
      add_to_token(other.row(channel), tiles.line_width, lines.row(channel));
  }

  void finish(const HeadTiles& tiles, Panel lines) const {
    for (Index channel = 0; channel < channels; ++channel) tiles.sum_across(lines.row(channel));
  }

  Index channels;
};

// The gradients of one sample's maps. Those of the steps that the layer lacks have no channels.
struct MapGradients {
  explicit MapGradients(const Mlaab& block)
      : residual(block.strips, block.is_block ? block.channels : 0, block.strips.count),
        query(block.strips, block.heads.empty() ? 0 : block.channels, block.strips.count),
        key(block.strips, block.shifts || !block.heads.empty() ? block.channels : 0, block.strips.count),
        shifted_hidden(block.strips, block.reduces ? block.hidden : 0, block.strips.count),
        lines(1, block.line_floats * block.head_width),
        summaries{lines.data, block.head_width} {}

  StripBuffer residual;  // of the output at first, then of the middle, and at last of the input
  StripBuffer query, key, shifted_hidden;
  const StripBuffer& shifted_input = key;  // the two are never needed at once
  Buffer lines;
  TileLines summaries;
};

// One strip of a worker's share, and its sample's maps.
struct Place {
  Share share;
  Index strip, pixels;  // the latter with the padding
  const Kept& kept;
  const MapGradients& gradients;
};

class Worker {
 public:
  Worker(const Mlaab& block, const Transposes& transposes, TileSums<PlainSum>& summaries)
      : block_(block),
        strips_(block.strips),
        transposes_(transposes),
        summaries_(summaries),
        output_gradient_(block.call, "out.gradient", block.outputs),
        input_gradient_(block.call, "x.gradient", block.channels),
        norm1_(block.norm1),
        norm2_(block.norm2),
        expand_(block.expand.weight),
        reduce_(block.reduce.weight),
        query_(block.query.weight),
        key_(block.key.weight),
        proj_(block.proj.weight),
        pool_(block.channels),
        running_(block.channels, strips_.length),
        first_(block.widest, strips_.length),
        second_(block.widest, strips_.length),
        context_(block.head_width, strips_.length),
        transposed_(strips_.length, block.widest) {
    for (const Head& head : block.heads) transforms_.emplace_back(head.transform);
  }

  // Stage 1: back through the projection and the heads, as far as the summaries.
  void through_heads(Place place) {
    const auto [share, strip, pixels, kept, gradients] = place;
    const Panel slopes = load_output_gradient(place), head_outputs = first_, head_gradients = second_;
    multiply(transposes_.proj, slopes, pixels, head_gradients, {}, kept.query.upcoming(strip, 2 * block_.channels));
    for (const Head& head : block_.heads) {
      const auto own = [&](const StripMap& map) { return map.strip(place.strip).from(head.first_channel); };
      const Panel gradient = head_gradients.from(head.first_channel), keys = own(kept.key);
      const Index width = block_.head_width;
      block_.head_output(kept, keys, head, strip, context_, head_outputs.from(head.first_channel));
      transforms_[head.tiles.head].add(gradient, transposed(context_, width, pixels), pixels);
      through_unit_norm(own(kept.query), gradient, pixels, own(gradients.query));

      const Panel context_gradient = context_;
      multiply(Factor(head.transform.matrix.transposed(), false), gradient, pixels, context_gradient);
      block_.times_summary(context_gradient, kept.summaries, head, strip, own(gradients.key));
      summaries_.add(share, strip, head.tiles, gradients.summaries, [&](Panel lines, RowPart part) {
        part.for_each_vector(head.tiles.column_step, [=](Index pixel, Index column, Integers mask) {
          for (Index channel = 0; channel < width; ++channel) {
            lines(channel, column) += keep(context_gradient(channel, pixel) * keys(channel, pixel), mask);
          }
        });
      });
    }
    proj_.add(slopes, transposed(head_outputs, block_.channels, pixels), pixels,
              strips_.upcoming(output_gradient_, share.sample, strip + 1));
  }

  // Stage 2: back through the queries, the keys and their norm, and then through the FEM's second linear map and GELU.
  void through_middle(Place place) {
    if (block_.heads.empty()) {
      load_output_gradient(place);
    } else {
      through_queries_and_keys(place);
    }
    if (block_.reduces) through_reduce(place);
  }

  // Stage 3: back through the second shift and the first linear map.
  void through_expand(Place place) {
    const auto [share, strip, pixels, kept, gradients] = place;
    const Panel slopes = first_;
    if (block_.reduces) {
      strips_.shift(gradients.shifted_hidden, strip, block_.hidden, Direction::kBackward, slopes);
    } else {
      strips_.load(output_gradient_, share.sample, strip, block_.hidden, slopes);
    }
    if (!block_.shifts) strips_.load(block_.input, share.sample, strip, block_.channels, second_);
    const Panel input = block_.shifts ? kept.shifted_input.strip(strip) : second_;
    expand_.add(slopes, transposed(input, block_.channels, pixels), pixels,
                block_.reduces ? Upcoming{} : strips_.upcoming(output_gradient_, share.sample, strip + 1));
    multiply(transposes_.expand, slopes, pixels, block_.shifts ? gradients.shifted_input.strip(strip) : second_, {},
             block_.shifts ? kept.shifted_input.upcoming(strip + 1, block_.channels)
                           : strips_.upcoming(block_.input, share.sample, strip + 1));
    if (!block_.shifts) store_input_gradient(place, second_);
  }

  // Stage 4: back through the first shift and the first norm.
  void through_input(Place place) {
    strips_.shift(place.gradients.shifted_input, place.strip, block_.channels, Direction::kBackward, second_);
    if (!block_.is_block) return store_input_gradient(place, second_);
    strips_.load(block_.input, place.share.sample, place.strip, block_.channels, first_);
    norm1_.add(first_, second_, place.pixels, running_gradient(place));
    store_input_gradient(place, running_gradient(place));
  }

  void add_parameter_gradients(const Call& call) const {
    if (block_.is_block) norm1_.add_to(call, "norm1");
    if (block_.hidden) expand_.add_to(call, "fem.expand.mix");
    if (block_.reduces) reduce_.add_to(call, "fem.reduce.mix");
    if (block_.heads.empty()) return;
    if (block_.is_block) norm2_.add_to(call, "norm2");
    query_.add_to(call, "attention.heads.query");
    key_.add_to(call, "attention.heads.key");
    proj_.add_to(call, "attention.proj");
    const Index width = block_.head_width;
    pool_.add_to(call.floats("attention.heads.pool.gradient", block_.channels));
    float* weights = call.floats("attention.heads.transform.gradient", block_.channels * width);
    float* biases = call.floats("attention.heads.transform_bias.gradient", block_.channels);
    for (std::size_t head = 0; head < transforms_.size(); ++head) {
      transforms_[head].add_to(weights + head * width * width, biases + head * width);
    }
  }

 private:
  // The gradient of the latest result on the way back. Only a block, with its residuals, needs it in later stages.
  Panel running_gradient(Place place) const {
    return block_.is_block ? place.gradients.residual.strip(place.strip) : Panel(running_);
  }

  Panel load_output_gradient(Place place) const {
    strips_.load(output_gradient_, place.share.sample, place.strip, block_.channels, running_gradient(place));
    return running_gradient(place);
  }

  void store_input_gradient(Place place, Panel gradient) const {
    strips_.store(gradient, block_.channels, input_gradient_, place.share.sample, place.strip);
  }

  void through_queries_and_keys(Place place) {
    const auto [share, strip, pixels, kept, gradients] = place;
    for (const Head& head : block_.heads) through_summary(place, head);
    block_.load_attention_input(kept, share.sample, strip, first_);
    const Panel input = transposed(first_, block_.channels, pixels), input_gradient = second_;
    query_.add(gradients.query.strip(strip), input, pixels, gradients.key.upcoming(strip, block_.channels));
    key_.add(gradients.key.strip(strip), input, pixels, gradients.query.upcoming(strip + 1, block_.channels));
    multiply(transposes_.query, gradients.query.strip(strip), pixels, input_gradient, {},
             kept.query.upcoming(strip + 1, block_.channels));
    multiply_add(transposes_.key, gradients.key.strip(strip), pixels, input_gradient);
    if (!block_.is_block) return store_input_gradient(place, input_gradient);
    norm2_.add(kept.middle.strip(strip), input_gradient, pixels, running_gradient(place));
  }

  // Back through one head's summaries and their softmax, to the queries.
  void through_summary(Place place, const Head& head) const {
    const Index width = block_.head_width;
    const float* pool = block_.pool + head.first_channel;
    const Panel queries = place.kept.query.strip(place.strip).from(head.first_channel);
    const Panel query_gradient = place.gradients.query.strip(place.strip).from(head.first_channel);
    block_.write_logits(head, queries, place.pixels, first_);
    strips_.for_each_row(place.strip, [&](RowPart part) {
      const Panel summary = place.kept.summaries.of(head.tiles, part.row), softmax = summary.from(width);
      const Panel summary_gradient = place.gradients.summaries.of(head.tiles, part.row);
      part.for_each_vector(head.tiles.column_step, [&](Index pixel, Index column, Integers mask) {
        const Floats weight = softmax_weight(first_(0, pixel) - softmax(kPeak, column)) / softmax(kTotal, column);
        const Floats along_difference = sum_of(width, [=](Index channel) {
          return summary_gradient(channel, column) * (queries(channel, pixel) - summary(channel, column));
        });
        const Floats logit_gradient = keep(block_.logit_scale * weight * along_difference, mask);
        for (Index channel = 0; channel < width; ++channel) {
          query_gradient(channel, pixel) +=
              keep(weight * summary_gradient(channel, column), mask) + logit_gradient * pool[channel];
          pool_.add(head.first_channel + channel, logit_gradient * queries(channel, pixel));
        }
      });
    });
  }

  void through_reduce(Place place) {
    const auto [share, strip, pixels, kept, gradients] = place;
    const Panel hidden = kept.shifted_hidden.strip(strip), hidden_gradient = gradients.shifted_hidden.strip(strip);
    const Panel slopes = running_gradient(place), activated = first_;
    multiply(transposes_.reduce, slopes, pixels, hidden_gradient, {},
             kept.shifted_hidden.upcoming(strip, block_.hidden));
    for (Index channel = 0; channel < block_.hidden; ++channel) {
      const auto read = [=](Index vector) { return load(hidden.row(channel) + vector * kLanes); };
      for_each_bundle(pixels / kLanes, read, [=](Index first, auto values) {
        const auto tails = normal_tail(values), derivatives = gelu_slopes(values, tails);
        UNROLLED for (int part = 0; part < values.kSize; ++part) {
          activated(channel, (first + part) * kLanes) = gelu(values[part], tails[part]);
          hidden_gradient(channel, (first + part) * kLanes) *= derivatives[part];
        }
      });
    }
    reduce_.add(slopes, transposed(activated, block_.hidden, pixels), pixels,
                block_.heads.empty() ? strips_.upcoming(output_gradient_, share.sample, strip + 1)
                                     : kept.middle.upcoming(strip + 1, block_.channels));
  }

  // The result is valid until the next call.
  Panel transposed(Panel panel, Index channels, Index pixels) const {
    transpose(panel, channels, pixels, transposed_);
    return transposed_;
  }

  void through_unit_norm(Panel queries, Panel gradient, Index pixels, Panel query_gradient) const {
    const Index width = block_.head_width;
    for (Index pixel = 0; pixel < pixels; pixel += kLanes) {
      const Floats factor = inverse_lengths<1>(queries.from(0, pixel), width)[0];
      const auto product = [=](Index channel) { return gradient(channel, pixel) * queries(channel, pixel); };
      const Floats along_query = sum_of(width, product) * factor * factor;
      for (Index channel = 0; channel < width; ++channel) {
        query_gradient(channel, pixel) = (gradient(channel, pixel) - along_query * queries(channel, pixel)) * factor;
      }
    }
  }

  const Mlaab& block_;
  const Strips& strips_;
  const Transposes& transposes_;
  TileSums<PlainSum>& summaries_;
  const Maps output_gradient_, input_gradient_;
  NormGradient norm1_, norm2_;
  LinearGradient expand_, reduce_, query_, key_, proj_;
  std::vector<LinearGradient> transforms_;
  ChannelSums pool_;
  Buffer running_, first_, second_, context_, transposed_;  // scratch
};

}  // namespace

void mlaab_backward(const Call& call) {
  const Mlaab block(call);
  const Transposes transposes(block, call.bf16);
  TileSums<PlainSum> summaries(call, block.strips, {block.head_width}, block.heads.size(), block.head_width);
  WorkerStates<Worker> workers(call, [&](int) { return Worker(block, transposes, summaries); });
  std::vector<std::unique_ptr<MapGradients>> maps(call.threads);  // a team has no more samples than workers

  for_each_team(call, [&](Team& team) {
    const auto gradients = [&](Index sample) -> auto& { return maps[team.leader + sample - team.first_sample]; };
    for (Index sample = team.first_sample; sample < team.first_sample + team.samples; ++sample) {
      if (!gradients(sample)) gradients(sample) = std::make_unique<MapGradients>(block);
    }
    const auto run = [&](void (Worker::*stage)(Place)) {
      team.share(block.strips.pixels_before, [&](Share share) {
        const Kept kept = block.kept(share.sample);
        for (Index strip = share.first; strip < share.last; ++strip) {
          (workers[share].*stage)({share, strip, block.strips.padded_pixels_of(strip), kept, *gradients(share.sample)});
        }
      });
    };
    if (!block.heads.empty()) {
      run(&Worker::through_heads);
      team.hand_out(block.heads.size(), [&](Index sample, Index head) {
        summaries.merge(sample, block.heads[head].tiles, gradients(sample)->summaries);
      });
    }
    if (!block.heads.empty() || block.reduces) run(&Worker::through_middle);
    if (block.hidden) run(&Worker::through_expand);
    if (block.shifts) run(&Worker::through_input);
  });
  workers.for_each([&](const Worker& worker) { worker.add_parameter_gradients(call); });
}
