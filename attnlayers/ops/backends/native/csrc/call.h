// One call of a kernel: its named arguments, and the threads that it runs on.
#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "interface.h"
#include "product.h"

class Call {
 public:
  Call(const Argument* arguments, int count, ParallelFunction parallel);

  bool has(const std::string& name) const { return find(name) != nullptr; }
  Index integer(const std::string& name) const { return Index(get(name).number); }
  float real(const std::string& name) const { return float(get(name).number); }
  float* floats(const std::string& name) const { return static_cast<float*>(get(name).data); }
  Index* integers(const std::string& name) const { return static_cast<Index*>(get(name).data); }
  const bool* flags(const std::string& name) const { return static_cast<const bool*>(get(name).data); }

  // Calls work(worker) once for each of the `threads` workers, and waits for them all.
  void run(const std::function<void(int)>& work) const;

  int threads = 1;
  bool bf16 = false;  // whether large products may round their factors to bfloat16

 private:
  const Argument* find(const std::string& name) const;
  const Argument& get(const std::string& name) const;

  const Argument* arguments_;
  int count_;
  ParallelFunction parallel_;
};

// Hands out numbered tasks to whichever worker is free. No result may depend on which worker takes which.
class Tasks {
 public:
  explicit Tasks(Index count) : count_(count) {}

  bool take(Index& task) { return (task = next_++) < count_; }

 private:
  const Index count_;
  std::atomic<Index> next_{0};
};

// The workers on one sample. Each gets a fixed share of the items, so that sums are always taken in one order.
struct Team {
  const Call& call;
  int leader;  // the first worker
  bool alone;  // whether the leader is the only one

  // Calls work(worker, first, last) for each worker's share of `count` items, and waits for them all.
  void share(Index count, const std::function<void(int, Index, Index)>& work) const;
};

// Calls work(sample, team) for each sample. A worker takes whole samples, which then stay in its cache, as long as
// there is one for every worker. All workers share each of the remaining samples.
void for_each_sample(const Call& call, const std::function<void(Index, const Team&)>& work);

// A batch of channels-last maps. The arguments `NAME.sample_step` and `NAME.token_step` are its strides.
struct Maps {
  Maps() = default;
  Maps(const Call& call, const std::string& name)
      : data(call.floats(name)),
        sample_step(call.integer(name + ".sample_step")),
        token_step(call.integer(name + ".token_step")) {}

  Tokens tokens(Index sample, Index first_token = 0, Index first_channel = 0) const {
    return {data + sample * sample_step + first_token * token_step + first_channel, token_step};
  }

  float* data = nullptr;
  Index sample_step = 0, token_step = 0;
};
