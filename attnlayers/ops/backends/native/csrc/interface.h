// What the library exports. library.py calls it.
#pragma once

// Raise this, and INTERFACE_VERSION in library.py, with any change to the arguments of a kernel.
constexpr int kInterfaceVersion = 5;

// A tensor's address and the number of bytes that it spans, or else only a number.
struct Argument {
  char name[48];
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

// Whether this library was built from the source that belongs to that version of library.py.
EXPORTED int attnlayers_has_interface(int version);

// Runs the kernel of that name. Without `parallel`, it starts threads of its own. After a failure, `message` says why.
EXPORTED int attnlayers_run(const char* kernel, const Argument* arguments, int count, ParallelFunction parallel,
                            char* message, int message_size);
