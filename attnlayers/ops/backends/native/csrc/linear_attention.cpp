// ops.linear_attention, with its first and second derivatives.
#include "linear_attention.h"

#include <cmath>

#include "kernels.h"

namespace {

class Workers {
 public:
  explicit Workers(const LinearAttention& layer)
      : layer_(layer), workers_(layer.call, [&layer](int) { return TileWorker(layer); }) {}

  // Runs one stage. A worker gets the same tiles in each.
  void for_each_tile(Team& team, const std::function<void(const TileWorker&)>& stage) {
    const Index tiles_in_sample = layer_.heads * layer_.tiles_in_map;
    team.share(tiles_in_sample, [&](Share share) {
      TileWorker& worker = workers_[share];
      for (Index item = share.first; item < share.last; ++item) {
        worker.tile = layer_.tile(team, (share.sample - team.first_sample) * tiles_in_sample + item);
        stage(worker);
      }
    });
  }

  void add_up_gradients() const {
    float *keys = layer_.memory("keys.gradient"), *values = layer_.memory("values.gradient");
    workers_.for_each([&](const TileWorker& worker) {
      for (Index row = 0; row < layer_.heads * layer_.slots; ++row) {
        add_to_token(worker.key_gradient.row(row), layer_.width, keys + row * layer_.width);
        add_to_token(worker.value_gradient.row(row), layer_.width, values + row * layer_.width);
      }
    });
  }

 private:
  const LinearAttention& layer_;
  WorkerStates<TileWorker> workers_;
};

// A row for each slot of each of a team's tiles.
struct SlotMap : Panel {
  SlotMap(const LinearAttention& layer, const Team& team)
      : memory(1, layer.tiles_of(team) * layer.slots * layer.tile_pixels) {
    data = memory.data;
    stride = layer.tile_pixels;
  }

  Buffer memory;
};

// For each slot of each of a team's maps, a sum over the pixels. Each tile has a row for its part.
struct SlotSums {
  SlotSums(const LinearAttention& attention, const Team& team)
      : layer(attention), tiles(layer.tiles_of(team)), parts(tiles, layer.slots) {
    parts.clear();
  }

  // The values must be zero in the padding.
  void write_part(Tile tile, Panel values) const {
    for (Index slot = 0; slot < layer.slots; ++slot) {
      const auto read = [=](Index vector) { return load(values.row(slot) + vector * kLanes); };
      parts.row(tile.number)[slot] = sum_of_lanes(sum_of(divide_up(tile.pixels, kLanes), read));
    }
  }

  // Each sum takes the place of its first part.
  void add_up() const {
    for (Index first = 0; first < tiles; first += layer.tiles_in_map) {
      for (Index slot = 0; slot < layer.slots; slot += kLanes) {
        parts(first, slot) =
            sum_of(layer.tiles_in_map, [&](Index tile) { return load(parts.row(first + tile) + slot); });
      }
    }
  }

  const float* of_map(Tile tile) const { return parts.row(tile.number - tile.first_pixel / layer.tile_pixels); }

  const LinearAttention& layer;
  const Index tiles;
  Buffer parts;
};

// Takes the scores to base 2. Writes, for each slot, the tile's largest score and the sum of 2^(score - that peak).
void summarise(const LinearAttention& layer, const TileWorker& worker, float* peaks, float* totals) {
  const Panel scores = layer.scores(worker.tile), exponents = worker.first;
  const Floats too_low = broadcast(std::numeric_limits<float>::lowest() / 2);
  const Index vectors = divide_up(worker.tile.pixels, kLanes), slots = layer.slots;
  for (Index pixel = 0; pixel < worker.tile.pixels; pixel += kLanes) {
    const Integers counted = layer.counted(worker.tile, pixel);
    for (Index slot = 0; slot < slots; ++slot) {
      const Floats score = scores(slot, pixel) *= kLog2OfE;
      exponents(slot, pixel) = counted ? score : too_low;
    }
  }
  for (Index slot = 0; slot < slots; ++slot) {
    const Floats lanes = peak_of({exponents.row(slot), kLanes}, vectors);
    float peak = lanes[0];
    for (int lane = 1; lane < kLanes; ++lane) peak = std::max(peak, lanes[lane]);
    peaks[slot] = peak;
  }
  for (Index slot = 0; slot < slots; ++slot) {
    totals[slot] = sum_of_lanes(exponentiate({exponents.row(slot), kLanes}, vectors, broadcast(peaks[slot])));
  }
}

// Writes a map's peaks and log_totals from its tiles' summaries, which it overwrites.
void merge_summaries(const LinearAttention& layer, Tile first_tile, Panel peaks, Panel totals) {
  for (Index slot = 0; slot < layer.slots; slot += kLanes) {
    const Floats peak = peak_of(peaks.from(0, slot), layer.tiles_in_map);
    exponentiate(peaks.from(0, slot), layer.tiles_in_map, peak);
    const Floats total = sum_of(layer.tiles_in_map, [=](Index tile) { return peaks(tile, slot) * totals(tile, slot); });
    for (int lane = 0; lane < std::min<Index>(kLanes, layer.slots - slot); ++lane) {
      layer.peaks(first_tile)[slot + lane] = peak[lane];
      layer.log_totals(first_tile)[slot + lane] = std::log2(total[lane]);
    }
  }
}

// Back through the weights, as far as the logits. Afterwards worker.first holds the weights' centred gradient.
void through_weights(const LinearAttention& layer, const TileWorker& worker, Panel weights, float* out_gradient,
                     Panel logit_gradient) {
  const Panel centred = worker.first;
  worker.compare(layer.values, out_gradient, centred);
  worker.centre(weights, centred);
  worker.fill(logit_gradient, [=](Index slot, Index pixel) { return weights(slot, pixel) * centred(slot, pixel); });
}

// Turns the logits' gradient into that of the scores, given its sums over the map.
void through_logits(const TileWorker& worker, Panel shares, const float* sums, Panel gradient) {
  worker.fill(gradient,
              [=](Index slot, Index pixel) { return gradient(slot, pixel) - shares(slot, pixel) * sums[slot]; });
}

// A gradient penalty sends zeros for the memories' directions, and through each leaky ReLU back to this layer's result.
bool is_zero(const float* values, Index count) {
  return std::all_of(values, values + count, [](float value) { return value == 0; });
}

}  // namespace

void linear_attention_forward(const Call& call) {
  const LinearAttention layer(call);
  float* out = layer.tokens("out");
  Workers workers(layer);
  for_each_team(call, [&](Team& team) {
    const SlotSums peaks(layer, team), totals(layer, team);
    workers.for_each_tile(team, [&](const TileWorker& worker) {
      const Panel scores = layer.scores(worker.tile);
      // The scores are a result of the operator, so even the part beyond the map's last pixel must be defined.
      if (worker.tile.pixels < layer.tile_pixels) std::fill_n(scores.data, layer.slots * scores.stride, 0.0f);
      worker.compare(layer.keys, layer.x, scores);
      summarise(layer, worker, peaks.parts.row(worker.tile.number), totals.parts.row(worker.tile.number));
    });
    for (Index first = 0; first < layer.tiles_of(team); first += layer.tiles_in_map) {
      merge_summaries(layer, layer.tile(team, first), peaks.parts.from(first), totals.parts.from(first));
    }
    workers.for_each_tile(team,
                          [&](const TileWorker& worker) { worker.retrieve({{layer.values, worker.weights()}}, out); });
  });
}

void linear_attention_backward(const Call& call) {
  const LinearAttention layer(call);
  float *out_gradient = layer.tokens("out.gradient"), *x_gradient = layer.tokens("x.gradient");
  if (is_zero(out_gradient, layer.token_floats)) {
    std::fill_n(x_gradient, layer.token_floats, 0.0f);
    return;
  }
  Workers workers(layer);
  for_each_team(call, [&](Team& team) {
    const SlotMap gradients(layer, team);  // of the logits, and then of the scores
    const SlotSums totals(layer, team);
    workers.for_each_tile(team, [&](const TileWorker& worker) {
      const Panel weights = worker.weights();
      through_weights(layer, worker, weights, out_gradient, worker.own(gradients));
      totals.write_part(worker.tile, worker.own(gradients));
      worker.add_to_gradient(weights, out_gradient, worker.value_gradient);
    });
    totals.add_up();
    workers.for_each_tile(team, [&](const TileWorker& worker) {
      const Panel gradient = worker.own(gradients);
      through_logits(worker, worker.shares(), totals.of_map(worker.tile), gradient);
      worker.retrieve({{layer.keys, gradient}}, x_gradient);
      worker.add_to_gradient(gradient, layer.x, worker.key_gradient);
    });
  });
  workers.add_up_gradients();
}

// The gradients of the backward pass. Since second derivatives are symmetric, they are the rates at which `out` and the
// three gradients change when x, the keys and the values move in the given directions.
void linear_attention_second(const Call& call) {
  const LinearAttention layer(call);
  float *out_gradient = layer.tokens("out.gradient"), *x_direction = layer.tokens("x.direction");
  float *out_rate = layer.tokens("out.rate"), *x_gradient_rate = layer.tokens("x.gradient");
  const float *key_direction = layer.memory("keys.direction"), *value_direction = layer.memory("values.direction");
  if (is_zero(key_direction, layer.memory_floats)) key_direction = nullptr;
  if (is_zero(value_direction, layer.memory_floats)) value_direction = nullptr;
  Workers workers(layer);
  for_each_team(call, [&](Team& team) {
    const SlotMap logit_rates(layer, team), gradients(layer, team), gradient_rates(layer, team);
    const SlotSums log_total_rates(layer, team), totals(layer, team), total_rates(layer, team);

    workers.for_each_tile(team, [&](const TileWorker& worker) {
      const Panel score_rate = worker.own(logit_rates), shares = worker.shares();
      worker.compare(layer.keys, x_direction, score_rate);
      if (key_direction) worker.compare(key_direction, layer.x, score_rate, score_rate);
      worker.fill(shares, [=](Index slot, Index pixel) { return shares(slot, pixel) * score_rate(slot, pixel); });
      log_total_rates.write_part(worker.tile, shares);
    });
    log_total_rates.add_up();

    workers.for_each_tile(team, [&](const TileWorker& worker) {
      const Panel weights = worker.weights(), centred = worker.first, weight_rate = worker.second;
      const Panel logit_rate = worker.own(logit_rates), gradient_rate = worker.own(gradient_rates);
      const float* log_total_rate = log_total_rates.of_map(worker.tile);
      worker.fill(logit_rate, [=](Index slot, Index pixel) {
        return weight_rate(slot, pixel) = logit_rate(slot, pixel) - log_total_rate[slot];
      });
      worker.centre(weights, weight_rate);  // for now, relative to the weights
      through_weights(layer, worker, weights, out_gradient, worker.own(gradients));
      worker.fill(gradient_rate,
                  [=](Index slot, Index pixel) { return weight_rate(slot, pixel) * centred(slot, pixel); });
      if (value_direction) worker.compare(value_direction, out_gradient, gradient_rate, gradient_rate);
      worker.centre(weights, gradient_rate);
      for (const Panel rate : {weight_rate, gradient_rate}) {
        worker.fill(rate, [=](Index slot, Index pixel) { return weights(slot, pixel) * rate(slot, pixel); });
      }
      totals.write_part(worker.tile, worker.own(gradients));
      total_rates.write_part(worker.tile, gradient_rate);
      worker.retrieve({{layer.values, weight_rate}, {value_direction, weights}}, out_rate);
      worker.add_to_gradient(weight_rate, out_gradient, worker.value_gradient);
    });
    totals.add_up();
    total_rates.add_up();

    workers.for_each_tile(team, [&](const TileWorker& worker) {
      const Panel shares = worker.shares(), logit_rate = worker.own(logit_rates), share_rate = worker.first;
      const Panel gradient = worker.own(gradients), gradient_rate = worker.own(gradient_rates);
      worker.fill(share_rate, [=](Index slot, Index pixel) { return shares(slot, pixel) * logit_rate(slot, pixel); });
      through_logits(worker, shares, totals.of_map(worker.tile), gradient);
      through_logits(worker, share_rate, totals.of_map(worker.tile), gradient_rate);
      through_logits(worker, shares, total_rates.of_map(worker.tile), gradient_rate);
      worker.retrieve({{layer.keys, gradient_rate}, {key_direction, gradient}}, x_gradient_rate);
      worker.add_to_gradient(gradient_rate, layer.x, worker.key_gradient);
      worker.add_to_gradient(gradient, x_direction, worker.key_gradient);
    });
  });
  workers.add_up_gradients();
}
