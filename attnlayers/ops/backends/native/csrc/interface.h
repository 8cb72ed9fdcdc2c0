// The one function that the library exports. library.py calls it, and has checked every tensor by then.
#pragma once

// A tensor's address, or else a number.
struct Argument {
  const char* name;
  void* data;
  double number;
};

// OpenMP's GOMP_parallel: it calls function(data) on each of `threads` threads.
using ParallelFunction = void (*)(void (*function)(void*), void* data, unsigned threads, unsigned flags);

enum Status { kDone = 0, kOutOfMemory = 1, kFailed = 2, kBadIndex = 3 };

#if defined(_WIN32)
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

// Runs the kernel of that name. Without `parallel`, it starts threads of its own. After a failure, `message` says why.
EXPORTED int attnlayers_run(const char* kernel, const Argument* arguments, int count, ParallelFunction parallel,
                            char* message, int message_size);
