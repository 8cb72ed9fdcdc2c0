// One call of a kernel: its named arguments, and the threads that it runs on.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "interface.h"
#include "product.h"

class Call {
 public:
  Call(const Argument* arguments, int count, ParallelFunction parallel);

  bool has(const std::string& name) const { return find(name) != nullptr; }
  Index integer(const std::string& name) const { return Index(get(name).number); }
  float real(const std::string& name) const { return float(get(name).number); }

  // Each of these throws if the tensor has fewer than `count` values.
  float* floats(const std::string& name, Index count) const { return tensor<float>(name, count); }
  Index* integers(const std::string& name, Index count) const { return tensor<Index>(name, count); }
  const bool* flags(const std::string& name, Index count) const { return tensor<bool>(name, count); }

  // Calls work(worker) once for each of the `threads` workers, and waits for them all.
  void run(const std::function<void(int)>& work) const;

  // If there is an argument `shares`, with the axes (stage, worker), this adds a worker's amount of work to it.
  void log_share(Index stage, int worker, Index amount) const;

  int threads = 1;
  bool bf16 = false;  // whether large products may round their factors to bfloat16

 private:
  const Argument* find(const std::string& name) const;
  const Argument& get(const std::string& name) const;
  void* memory(const std::string& name, Index bytes) const;

  template <class Value>
  Value* tensor(const std::string& name, Index count) const {
    return static_cast<Value*>(memory(name, count * sizeof(Value)));
  }

  const Argument* arguments_;
  int count_;
  ParallelFunction parallel_;
  bool logs_shares_ = false;
};

// Hands out numbered tasks to whichever worker is free. No result may depend on which worker takes which.
class Tasks {
 public:
  explicit Tasks(Index count) : count_(count) {}

  // For the tasks that are all of a call's work. It logs the shares of workers that are equally fast.
  Tasks(const Call& call, Index count);

  bool take(Index& task) { return (task = next_++) < count_; }

 private:
  const Index count_;
  std::atomic<Index> next_{0};
};

// Consecutive items of one sample, such as rows or tiles, that one worker takes.
struct Share {
  int worker;
  Index sample, first, last;
};

// Some workers and the samples that they work on: one worker with one sample, or else all of the workers.
class Team {
 public:
  using Work = std::function<void(Share)>;

  Team(const Call& call, Index first_sample, Index samples, int leader, int size)
      : first_sample(first_sample), samples(samples), leader(leader), size(size), call_(call) {}

  // Lines up the `count` items of each sample, gives each worker an equal run of them, and waits for all workers.
  // A run that spans several samples comes as one share for each, so only a worker's first share can start after
  // item 0. The shares are the same in every call, so that sums are always taken in one order.
  void share(Index count, const Work& work);

  // The same for items of unequal cost. `costs_before` has the summed cost before each item, and then that of all.
  void share(const std::vector<Index>& costs_before, const Work& work);

  // Calls work(sample, item) for the `count` items of each sample, on any worker. It is for small steps, such as
  // adding up what the workers have summed.
  void hand_out(Index count, const std::function<void(Index, Index)>& work) const;

  const Index first_sample, samples;
  const int leader, size;  // the first worker, and how many there are

 private:
  void run(const std::function<void(int)>& work) const { size == 1 ? work(leader) : call_.run(work); }

  const Call& call_;
  Index stage_ = 0;
};

// Calls work(team) until every sample has been in a team. A worker takes whole samples, which then stay in its cache,
// as long as there is one for every worker. All workers then share the remaining samples.
void for_each_team(const Call& call, const std::function<void(Team&)>& work);

// Each worker's own state, such as its buffers. The worker makes it when it gets its first share.
template <class State>
class WorkerStates {
 public:
  WorkerStates(const Call& call, std::function<State(int)> make) : make_(make), states_(call.threads) {}

  State& operator[](Share share) {
    std::unique_ptr<State>& state = states_[share.worker];
    if (!state) state.reset(new State(make_(share.worker)));
    return *state;
  }

  // In the order of the workers.
  template <class Visit>
  void for_each(Visit visit) const {
    for (const std::unique_ptr<State>& state : states_) {
      if (state) visit(*state);
    }
  }

 private:
  const std::function<State(int)> make_;
  std::vector<std::unique_ptr<State>> states_;
};

// A batch of channels-last maps. The arguments `NAME.sample_step` and `NAME.token_step` are its strides.
struct Maps {
  Maps() = default;

  // It throws unless each of the call's `batch` maps has these channels for `height` times `width` pixels.
  Maps(const Call& call, const std::string& name, Index channels)
      : Maps(call, name, channels, call.integer("height") * call.integer("width")) {}
  Maps(const Call& call, const std::string& name, Index channels, Index pixels);

  Tokens tokens(Index sample, Index first_token = 0, Index first_channel = 0) const {
    return {data + sample * sample_step + first_token * token_step + first_channel, token_step};
  }

  Index sample_step = 0, token_step = 0;
  float* data = nullptr;
};
