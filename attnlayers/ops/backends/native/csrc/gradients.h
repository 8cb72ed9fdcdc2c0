// The backward passes of nn.Linear and nn.LayerNorm. Each worker sums the parameters' gradients over its own pixels,
// and the workers' sums are then added up in a fixed order.
#pragma once

#include "modules.h"

// The gradient of a parameter with one value for each channel. Each lane has a sum of its own until the end.
class ChannelSums {
 public:
  explicit ChannelSums(Index channels) : channels_(channels), sums_(channels, kLanes) { sums_.clear(); }

  void add(Index channel, Floats values) const { sums_(channel, 0) += values; }

  void add(Panel values, Index pixels) const {
    for (Index channel = 0; channel < channels_; ++channel) {
      add(channel, sum_of(pixels / kLanes, [=](Index vector) { return load(values.row(channel) + vector * kLanes); }));
    }
  }

  void add_to(float* gradient) const {
    for (Index channel = 0; channel < channels_; ++channel) gradient[channel] += sum_of_lanes(sums_(channel, 0));
  }

 private:
  Index channels_;
  Buffer sums_;
};

class LinearGradient {
 public:
  explicit LinearGradient(const Factor& weight)
      : inputs_(weight.matrix.depth),
        outputs_(weight.matrix.rows),
        bf16_(weight.rounded),
        weight_(outputs_, inputs_),
        bias_(outputs_) {
    weight_.clear();
  }

  // The input comes transposed, with a row for each pixel, since this product sums over the pixels.
  void add(Panel output_gradient, Panel transposed_input, Index pixels, Upcoming upcoming = {}) {
    left_.assign(matrix_of(output_gradient, outputs_, pixels), bf16_);
    multiply_add(left_, transposed_input, inputs_, weight_, upcoming);
    bias_.add(output_gradient, pixels);
  }

  void add_to(float* weight_gradient, float* bias_gradient) const {
    for (Index output = 0; output < outputs_; ++output) {
      add_to_token(weight_.row(output), inputs_, weight_gradient + output * inputs_);
    }
    bias_.add_to(bias_gradient);
  }

  void add_to(const Call& call, const std::string& name) const {
    add_to(call.floats(name + ".weight.gradient", outputs_ * inputs_), call.floats(name + ".bias.gradient", outputs_));
  }

 private:
  Index inputs_, outputs_;
  bool bf16_;
  Buffer weight_;
  ChannelSums bias_;
  Factor left_;
};

class NormGradient {
 public:
  explicit NormGradient(const LayerNorm& norm) : norm_(norm), weight_(norm.channels), bias_(norm.channels) {}

  // Adds the gradient of the norm's input to `input_gradient`.
  void add(Panel input, Panel output_gradient, Index pixels, Panel input_gradient) const {
    const Index channels = norm_.channels;
    const float* weight = norm_.weight;
    for_each_bundle_of(pixels, [=](Index pixel, auto count) {
      constexpr int kCount = decltype(count)::value;
      const Panel values = input.from(0, pixel), gradients = output_gradient.from(0, pixel);
      const auto moments = norm_.moments<kCount>(values);
      const auto standard = [=](Index channel, int part) {
        return (values(channel, part * kLanes) - moments.mean[part]) * moments.inverse_deviation[part];
      };
      const auto slope = [=](Index channel, int part) { return gradients(channel, part * kLanes) * weight[channel]; };
      const auto slopes = sum_channels<kCount>(channels, slope);
      const auto products = sum_channels<kCount>(
          channels, [=](Index channel, int part) { return slope(channel, part) * standard(channel, part); });
      const float share = 1.0f / channels;
      for (Index channel = 0; channel < channels; ++channel) {
        Floats weight_gradient{};
        UNROLLED for (int part = 0; part < kCount; ++part) {
          const Floats value = standard(channel, part), common = (slopes[part] + value * products[part]) * share;
          weight_gradient += gradients(channel, part * kLanes) * value;
          input_gradient(channel, pixel + part * kLanes) +=
              (slope(channel, part) - common) * moments.inverse_deviation[part];
        }
        weight_.add(channel, weight_gradient);
      }
    });
    bias_.add(output_gradient, pixels);
  }

  void add_to(const Call& call, const std::string& name) const {
    weight_.add_to(call.floats(name + ".weight.gradient", norm_.channels));
    bias_.add_to(call.floats(name + ".bias.gradient", norm_.channels));
  }

 private:
  LayerNorm norm_;
  ChannelSums weight_, bias_;
};
