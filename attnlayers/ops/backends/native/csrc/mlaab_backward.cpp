// The backward pass of the additive MLAAB. Each stage needs the whole result of the one before it.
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

// The gradients of one sample's maps.
struct MapGradients {
  explicit MapGradients(const Mlaab& block)
      : residual(block.strips, block.channels, block.strips.count),
        query(block.strips, block.channels, block.strips.count),
        key(block.strips, block.channels, block.strips.count),
        summary(block.strips, block.channels, block.strips.count),
        shifted_hidden(block.strips, block.hidden, block.strips.count) {}

  StripBuffer residual;  // of the output at first, then of the middle, and at last of the input
  StripBuffer query, key;
  StripBuffer summary;  // each pixel's share, before the sum over its tile
  StripBuffer shifted_hidden;
  const StripBuffer& shifted_input = summary;  // the two are never needed at once
};

class Worker {
 public:
  Worker(const Mlaab& block, const Transposes& transposes)
      : block_(block),
        strips_(block.strips),
        transposes_(transposes),
        output_gradient_(block.call, "out.gradient", block.channels),
        input_gradient_(block.call, "x.gradient", block.channels),
        norm1_(block.norm1),
        norm2_(block.norm2),
        expand_(block.channels, block.hidden, block.call.bf16),
        reduce_(block.hidden, block.channels, block.call.bf16),
        query_(block.channels, block.channels, block.call.bf16),
        key_(block.channels, block.channels, block.call.bf16),
        proj_(block.channels, block.channels, block.call.bf16),
        pool_(block.channels),
        first_(std::max(block.channels, block.hidden), strips_.pixels),
        second_(std::max(block.channels, block.hidden), strips_.pixels),
        context_(block.head_width, strips_.pixels),
        transposed_(strips_.pixels, std::max(block.channels, block.hidden)),
        lines_(block.head_width, strips_.padded_width) {
    for (std::size_t head = 0; head < block.heads.size(); ++head) {
      transforms_.emplace_back(block.head_width, block.head_width, false);
    }
  }

  // Stage 1: back through the projection and the heads, as far as the summaries.
  void through_heads(Index sample, const MapGradients& gradients, Index strip) {
    const Panel residual = gradients.residual.strip(strip), head_outputs = first_, head_gradients = second_;
    strips_.load(output_gradient_, sample, strip, block_.channels, residual);
    if (block_.heads.empty()) return;
    const Kept kept = block_.kept(sample);
    const Index pixels = strips_.pixels_of(strip), width = block_.head_width;
    multiply(transposes_.proj, residual, pixels, head_gradients, {},
             kept.query.upcoming(strip, 2 * block_.channels + block_.heads.size()));
    for (std::size_t number = 0; number < block_.heads.size(); ++number) {
      const Head& head = block_.heads[number];
      const auto own = [&](const StripMap& map) { return map.strip(strip).from(head.first_channel); };
      const Panel gradient = head_gradients.from(head.first_channel), keys = own(kept.key);
      block_.head_output(kept, keys, head, strip, context_, head_outputs.from(head.first_channel));
      transforms_[number].add(gradient, transposed(context_, width, pixels), pixels);
      through_unit_norm(own(kept.query), gradient, pixels, own(gradients.query));

      const Panel context_gradient = context_, summary_gradient = own(gradients.summary);
      multiply(Factor(head.transform.matrix.transposed(), false), gradient, pixels, context_gradient);
      block_.times_summary(context_gradient, kept.summaries, head, strip, own(gradients.key));
      for (Index channel = 0; channel < width; ++channel) {
        for (Index pixel = 0; pixel < pixels; pixel += kLanes) {
          summary_gradient(channel, pixel) = context_gradient(channel, pixel) * keys(channel, pixel);
        }
      }
    }
    proj_.add(residual, transposed(head_outputs, block_.channels, pixels), pixels,
              strips_.upcoming(output_gradient_, sample, strip + 1));
  }

  // Stage 2: back through one head's summaries and their softmax, to the queries.
  void through_summaries(Index sample, const MapGradients& gradients, Index number) {
    const Kept kept = block_.kept(sample);
    const Head& head = block_.heads[number];
    const Index width = block_.head_width;
    const float* pool = block_.pool + head.first_channel;
    const auto own = [&](const StripMap& map, Index row) {
      return map.image_row(strips_, row).from(head.first_channel);
    };
    for (Index top = 0; top < strips_.height; top += head.tile_height) {
      const Index bottom = std::min(top + head.tile_height, strips_.height);
      const Panel summary = block_.summary(kept.summaries, head, top), summary_gradient = lines_;
      lines_.clear();
      for (Index row = top; row < bottom; ++row) {
        const Panel shares = own(gradients.summary, row);
        for (Index channel = 0; channel < width; ++channel) {
          for (Index column = 0; column < strips_.padded_width; column += kLanes) {
            summary_gradient(channel, column) += shares(channel, column);
          }
        }
      }
      for (Index channel = 0; channel < width; ++channel)
        sum_across_tiles(strips_, head, summary_gradient.row(channel));

      for (Index row = top; row < bottom; ++row) {
        const Panel queries = own(kept.query, row), query_gradient = own(gradients.query, row);
        const Panel weights = kept.weights.image_row(strips_, row).from(number);
        for (Index column = 0; column < strips_.padded_width; column += kLanes) {
          const Floats weight = weights(0, column);
          const Floats logit_gradient =
              block_.logit_scale * weight * sum_of(width, [=](Index channel) {
                return summary_gradient(channel, column) * (queries(channel, column) - summary(channel, column));
              });
          for (Index channel = 0; channel < width; ++channel) {
            query_gradient(channel, column) +=
                weight * summary_gradient(channel, column) + logit_gradient * pool[channel];
            pool_.add(head.first_channel + channel, logit_gradient * queries(channel, column));
          }
        }
      }
    }
  }

  // Stage 3: back through the queries, the keys and their norm, and then through the FEM's second linear map and GELU.
  void through_reduce(Index sample, const MapGradients& gradients, Index strip) {
    const Kept kept = block_.kept(sample);
    const Index pixels = strips_.pixels_of(strip);
    const Panel residual = gradients.residual.strip(strip);
    if (!block_.heads.empty()) {
      const Panel middle = kept.middle.strip(strip), normalised_gradient = second_;
      block_.norm2.apply(middle, pixels, first_);
      const Panel normalised = transposed(first_, block_.channels, pixels);
      query_.add(gradients.query.strip(strip), normalised, pixels);
      key_.add(gradients.key.strip(strip), normalised, pixels);
      multiply(transposes_.query, gradients.query.strip(strip), pixels, normalised_gradient);
      multiply_add(transposes_.key, gradients.key.strip(strip), pixels, normalised_gradient);
      norm2_.add(middle, normalised_gradient, pixels, residual);
    }
    const Panel hidden = kept.shifted_hidden.strip(strip), hidden_gradient = gradients.shifted_hidden.strip(strip);
    const Panel activated = first_;
    multiply(transposes_.reduce, residual, pixels, hidden_gradient, {},
             kept.shifted_hidden.upcoming(strip, block_.hidden));
    for (Index channel = 0; channel < block_.hidden; ++channel) {
      const auto read = [=](Index vector) { return load(hidden.row(channel) + vector * kLanes); };
      for_each_bundle(pixels / kLanes, read, [=](Index first, auto values) {
        const auto tails = normal_tail(values), slopes = gelu_slopes(values, tails);
        UNROLLED for (int part = 0; part < values.kSize; ++part) {
          activated(channel, (first + part) * kLanes) = gelu(values[part], tails[part]);
          hidden_gradient(channel, (first + part) * kLanes) *= slopes[part];
        }
      });
    }
    reduce_.add(residual, transposed(activated, block_.hidden, pixels), pixels,
                kept.middle.upcoming(strip + 1, block_.channels));
  }

  // Stage 4: back through the second shift and the first linear map.
  void through_expand(Index sample, const MapGradients& gradients, Index strip) {
    const Index pixels = strips_.pixels_of(strip);
    shift(strips_, gradients.shifted_hidden, strip, block_.hidden, Direction::kBackward, first_);
    expand_.add(first_, transposed(block_.kept(sample).shifted_input.strip(strip), block_.channels, pixels), pixels,
                strips_.upcoming(block_.input, sample, strip));
    multiply(transposes_.expand, first_, pixels, gradients.shifted_input.strip(strip), {},
             block_.kept(sample).shifted_input.upcoming(strip + 1, block_.channels));
  }

  // Stage 5: back through the first shift and the first norm.
  void through_norm(Index sample, const MapGradients& gradients, Index strip) {
    const Panel residual = gradients.residual.strip(strip);
    strips_.load(block_.input, sample, strip, block_.channels, first_);
    shift(strips_, gradients.shifted_input, strip, block_.channels, Direction::kBackward, second_);
    norm1_.add(first_, second_, strips_.pixels_of(strip), residual);
    strips_.store(residual, block_.channels, input_gradient_, sample, strip);
  }

  void add_parameter_gradients(const Call& call) const {
    norm1_.add_to(call, "norm1");
    expand_.add_to(call, "fem.expand.mix");
    reduce_.add_to(call, "fem.reduce.mix");
    if (block_.heads.empty()) return;
    norm2_.add_to(call, "norm2");
    query_.add_to(call, "attention.heads.query");
    key_.add_to(call, "attention.heads.key");
    proj_.add_to(call, "attention.proj");
    pool_.add_to(call.floats("attention.heads.pool.gradient", block_.channels));
    float* weights = call.floats("attention.heads.transform.gradient", block_.channels * block_.head_width);
    float* biases = call.floats("attention.heads.transform_bias.gradient", block_.channels);
    for (std::size_t head = 0; head < transforms_.size(); ++head) {
      transforms_[head].add_to(weights + head * block_.head_width * block_.head_width,
                               biases + head * block_.head_width);
    }
  }

 private:
  // The result is valid until the next call.
  Panel transposed(Panel panel, Index channels, Index pixels) const {
    transpose(panel, channels, pixels, transposed_);
    return transposed_;
  }

  void through_unit_norm(Panel queries, Panel gradient, Index pixels, Panel query_gradient) const {
    const Index width = block_.head_width;
    for (Index pixel = 0; pixel < pixels; pixel += kLanes) {
      const Floats factor = inverse_length(queries, width, pixel);
      const auto product = [=](Index channel) { return gradient(channel, pixel) * queries(channel, pixel); };
      const Floats along_query = sum_of(width, product) * factor * factor;
      for (Index channel = 0; channel < width; ++channel) {
        query_gradient(channel, pixel) = (gradient(channel, pixel) - along_query * queries(channel, pixel)) * factor;
      }
    }
  }

  const Mlaab& block_;
  const Strips strips_;
  const Transposes& transposes_;
  const Maps output_gradient_, input_gradient_;
  NormGradient norm1_, norm2_;
  LinearGradient expand_, reduce_, query_, key_, proj_;
  std::vector<LinearGradient> transforms_;
  ChannelSums pool_;
  Buffer first_, second_, context_, transposed_, lines_;  // scratch
};

}  // namespace

void mlaab_backward(const Call& call) {
  const Mlaab block(call);
  const Transposes transposes(block, call.bf16);
  std::vector<Worker> workers;
  for (int worker = 0; worker < call.threads; ++worker) workers.emplace_back(block, transposes);
  std::vector<std::unique_ptr<MapGradients>> gradients_of_teams(call.threads);

  for_each_team(call, [&](Team& team) {
    std::unique_ptr<MapGradients>* gradients = &gradients_of_teams[team.leader];
    for (Index sample = 0; sample < team.samples; ++sample) {
      if (!gradients[sample]) gradients[sample] = std::make_unique<MapGradients>(block);
    }
    const auto run = [&](auto stage, Index count) {
      team.share(count, [&](Share share) {
        for (Index item = share.first; item < share.last; ++item) {
          std::invoke(stage, workers[share.worker], share.sample, *gradients[share.sample - team.first_sample], item);
        }
      });
    };
    run(&Worker::through_heads, block.strips.count);
    run(&Worker::through_summaries, block.heads.size());
    run(&Worker::through_reduce, block.strips.count);
    run(&Worker::through_expand, block.strips.count);
    run(&Worker::through_norm, block.strips.count);
  });
  for (const Worker& worker : workers) worker.add_parameter_gradients(call);
}
