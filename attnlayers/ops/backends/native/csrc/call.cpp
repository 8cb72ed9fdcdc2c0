#include "call.h"

#include <exception>
#include <future>
#include <stdexcept>
#include <vector>

Call::Call(const Argument* arguments, int count, ParallelFunction parallel)
    : arguments_(arguments), count_(count), parallel_(parallel) {
  threads = int(integer("threads"));
  bf16 = integer("bf16") != 0;
}

const Argument* Call::find(const std::string& name) const {
  for (int index = 0; index < count_; ++index) {
    if (name == arguments_[index].name) return &arguments_[index];
  }
  return nullptr;
}

const Argument& Call::get(const std::string& name) const {
  if (const Argument* argument = find(name)) return *argument;
  throw std::invalid_argument("the argument " + name + " is missing");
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

void Team::share(Index count, const std::function<void(int, Index, Index)>& work) const {
  if (alone) return work(leader, 0, count);
  call.run([&](int worker) {
    const Index first = count * worker / call.threads, last = count * (worker + 1) / call.threads;
    if (first < last) work(worker, first, last);
  });
}

void for_each_sample(const Call& call, const std::function<void(Index, const Team&)>& work) {
  const Index batch = call.integer("batch"), each = batch / call.threads;
  if (each > 0) {
    call.run([&](int worker) {
      for (Index sample = worker * each; sample < (worker + 1) * each; ++sample) work(sample, {call, worker, true});
    });
  }
  for (Index sample = each * call.threads; sample < batch; ++sample) work(sample, {call, 0, false});
}
