#include "call.h"

#include <exception>
#include <future>
#include <numeric>
#include <stdexcept>

Call::Call(const Argument* arguments, int count, ParallelFunction parallel)
    : arguments_(arguments), count_(count), parallel_(parallel) {
  threads = int(integer("threads"));
  bf16 = integer("bf16") != 0;
  logs_shares_ = has("shares");
}

const Argument* Call::find(const std::string& name) const {
  for (int index = 0; index < count_; ++index) {
    if (name[0] == arguments_[index].name[0] && name == arguments_[index].name) return &arguments_[index];
  }
  return nullptr;
}

const Argument& Call::get(const std::string& name) const {
  if (const Argument* argument = find(name)) return *argument;
  throw std::invalid_argument("the argument " + name + " is missing");
}

void* Call::memory(const std::string& name, Index bytes) const {
  const Argument& argument = get(name);
  const Index size = argument.data ? Index(argument.number) : 0;
  if (size >= bytes) return argument.data;
  throw std::invalid_argument("the argument " + name + " needs " + std::to_string(bytes) + " bytes, and has " +
                              std::to_string(size));
}

void Call::log_share(Index stage, int worker, Index amount) const {
  if (logs_shares_) integers("shares", (stage + 1) * threads)[stage * threads + worker] += amount;
}

void Call::run(const std::function<void(int)>& work) const {
  // OpenMP may give fewer threads than it is asked for, so a thread takes on workers until none is left.
  Tasks workers(threads);
  std::vector<std::exception_ptr> errors(threads);
  std::function<void()> serve = [&] {
    const ProductUnit unit(bf16);
    for (Index worker; workers.take(worker);) {
      try {
        work(int(worker));
      } catch (...) {
        errors[worker] = std::current_exception();
      }
    }
  };
  if (parallel_ && threads > 1) {
    parallel_([](void* function) { (*static_cast<std::function<void()>*>(function))(); }, &serve, threads, 0);
  } else {
    std::vector<std::future<void>> others;  // a future waits for its thread when it is destroyed
    for (int other = 1; other < threads; ++other) others.push_back(std::async(std::launch::async, serve));
    serve();
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

Tasks::Tasks(const Call& call, Index count) : count_(count) {
  for (int worker = 0; worker < call.threads; ++worker) call.log_share(0, worker, (count + worker) / call.threads);
}

void Team::share(Index count, const Work& work) {
  std::vector<Index> costs_before(count + 1);
  std::iota(costs_before.begin(), costs_before.end(), 0);
  share(costs_before, work);
}

void Team::share(const std::vector<Index>& costs_before, const Work& work) {
  const Index stage = stage_++, sample_cost = costs_before.back();
  run([&](int worker) {
    // An item belongs to the worker in whose part of the whole cost it starts.
    const auto first_item = [&](int member, Index sample) -> Index {
      const Index cost = samples * sample_cost * member / size - sample * sample_cost;
      return std::lower_bound(costs_before.begin(), costs_before.end() - 1, cost) - costs_before.begin();
    };
    for (Index sample = 0; sample < samples; ++sample) {
      const Index first = first_item(worker - leader, sample), last = first_item(worker - leader + 1, sample);
      if (first == last) continue;
      call_.log_share(stage, worker, costs_before[last] - costs_before[first]);
      work({worker, first_sample + sample, first, last});
    }
  });
}

void Team::hand_out(Index count, const std::function<void(Index, Index)>& work) const {
  Tasks tasks(samples * count);
  run([&](int) {
    for (Index task; tasks.take(task);) work(first_sample + task / count, task % count);
  });
}

void for_each_team(const Call& call, const std::function<void(Team&)>& work) {
  const Index batch = call.integer("batch"), each = batch / call.threads, remaining = batch % call.threads;
  if (each > 0) {
    call.run([&](int worker) {
      for (Index sample = worker * each; sample < (worker + 1) * each; ++sample) {
        Team alone(call, sample, 1, worker, 1);
        work(alone);
      }
    });
  }
  Team everyone(call, batch - remaining, remaining, 0, call.threads);
  if (remaining > 0) work(everyone);
}

Maps::Maps(const Call& call, const std::string& name, Index channels, Index pixels)
    : sample_step(call.integer(name + ".sample_step")),
      token_step(call.integer(name + ".token_step")),
      data(call.floats(name, (call.integer("batch") - 1) * sample_step + (pixels - 1) * token_step + channels)) {}
