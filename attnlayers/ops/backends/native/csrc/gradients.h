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
  LinearGradient(Index inputs, Index outputs, bool bf16)
      : inputs_(inputs), outputs_(outputs), bf16_(bf16), weight_(outputs, inputs), bias_(outputs) {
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
      for (Index input = 0; input < inputs_; ++input) {
        weight_gradient[output * inputs_ + input] += weight_.row(output)[input];
      }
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
    for (Index pixel = 0; pixel < pixels; pixel += kLanes) {
      const LayerNorm::Moments moments = norm_.moments(input, pixel);
      const auto standard = [=](Index channel) {
        return (input(channel, pixel) - moments.mean) * moments.inverse_deviation;
      };
      const auto slope = [=](Index channel) { return output_gradient(channel, pixel) * weight[channel]; };
      const Floats mean_slope = sum_of(channels, slope) / float(channels);
      const Floats correlation =
          sum_of(channels, [=](Index channel) { return slope(channel) * standard(channel); }) / float(channels);
      for (Index channel = 0; channel < channels; ++channel) {
        const Floats value = standard(channel), gradient = output_gradient(channel, pixel);
        input_gradient(channel, pixel) +=
            (slope(channel) - mean_slope - value * correlation) * moments.inverse_deviation;
        weight_.add(channel, gradient * value);
      }
    }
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
