// nn.Linear and nn.LayerNorm. Each reads its parameters from the call, under the name of the PyTorch module.
#pragma once

#include <cmath>

#include "call.h"

struct Linear {
  Linear() = default;

  // `first_output` leaves out that many of the module's outputs.
  Linear(const Call& call, const std::string& name, Index inputs, Index outputs, bool bf16, Index first_output = 0)
      : bias(call.floats(name + ".bias", first_output + outputs) + first_output) {
    const float* all_rows = call.floats(name + ".weight", (first_output + outputs) * inputs);
    weight.assign({all_rows + first_output * inputs, outputs, inputs, inputs, 1}, bf16);
  }

  void apply(Panel input, Index pixels, Panel out, Panel residual = {}, Upcoming upcoming = {}) const {
    multiply(weight, input, pixels, out, {bias, residual}, upcoming);
  }

  Factor weight;
  const float* bias = nullptr;
};

struct LayerNorm {
  LayerNorm() = default;
  LayerNorm(const Call& call, const std::string& name, Index width)
      : weight(call.floats(name + ".weight", width)),
        bias(call.floats(name + ".bias", width)),
        epsilon(call.real(name + ".eps")),
        channels(width) {}

  template <int kCount>
  struct Moments {
    Bundle<kCount> mean, inverse_deviation;
  };

  // Of kCount vectors of pixels.
  template <int kCount>
  Moments<kCount> moments(Panel input) const {
    const float share = 1.0f / channels;
    const auto sums = sum_channels<kCount>(
        channels, [=](Index channel, int part) { return load(input.row(channel) + part * kLanes); });
    const auto mean = Bundle<kCount>::of([&](int part) { return share * sums[part]; });
    const auto squares = sum_channels<kCount>(channels, [=](Index channel, int part) {
      const Floats centred = input(channel, part * kLanes) - mean[part];
      return centred * centred;
    });
    return {mean, Bundle<kCount>::of([&](int part) { return 1.0f / square_root(share * squares[part] + epsilon); })};
  }

  void apply(Panel input, Index pixels, Panel out) const {
    for_each_bundle_of(pixels, [=, *this](Index pixel, auto count) {
      constexpr int kCount = decltype(count)::value;
      const auto found = moments<kCount>(input.from(0, pixel));
      for (Index channel = 0; channel < channels; ++channel) {
        const Floats gain = broadcast(weight[channel]), offset = broadcast(bias[channel]);
        UNROLLED for (int part = 0; part < kCount; ++part) {
          const Floats centred = input(channel, pixel + part * kLanes) - found.mean[part];
          out(channel, pixel + part * kLanes) = centred * found.inverse_deviation[part] * gain + offset;
        }
      }
    });
  }

  // The same for one pixel whose channels lie side by side. `out` is padded with zeros to whole vectors.
  void apply_to_token(const float* token, float* out) const {
    Floats sums{}, squares{};
    for (Index channel = 0; channel < channels; channel += kLanes) {
      sums += load_at_most(token + channel, channels - channel);
    }
    const float mean = sum_of_lanes(sums) / channels;
    for (Index channel = 0; channel < channels; channel += kLanes) {
      const Index remaining = channels - channel;
      const Floats centred = keep(load_at_most(token + channel, remaining) - mean, first_lanes(remaining));
      squares += centred * centred;
      store(out + channel, centred);
    }
    const float inverse_deviation = 1 / std::sqrt(sum_of_lanes(squares) / channels + epsilon);
    for (Index channel = 0; channel < channels; channel += kLanes) {
      const Floats gain = load_at_most(weight + channel, channels - channel) * inverse_deviation;
      store(out + channel, load(out + channel) * gain + load_at_most(bias + channel, channels - channel));
    }
  }

  const float *weight = nullptr, *bias = nullptr;
  float epsilon = 0;
  Index channels = 0;
};
