// Threads and error codes for the CPU library.
#pragma once
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <exception>
#include <new>
#include <thread>
#include <vector>

namespace rotdet {

#ifdef _OPENMP
// True in a process that has forked without exec. Covers a fork that happened before this library was loaded.
inline bool read_fork_flag() {
  constexpr unsigned kForkNoExec = 0x40;  // PF_FORKNOEXEC in Linux's /proc/PID/stat
  char line[1024] = {};
  unsigned flags = 0;
  if (FILE* file = std::fopen("/proc/self/stat", "r")) {
    const char* name_end = std::fgets(line, sizeof line, file) ? std::strrchr(line, ')') : nullptr;
    if (name_end) std::sscanf(name_end + 1, " %*c %*d %*d %*d %*d %*d %u", &flags);
    std::fclose(file);
  }
  return flags & kForkNoExec;
}

// A forked child inherits OpenMP's pool without its threads, and would wait for them forever.
inline std::atomic<bool> is_forked{(pthread_atfork(nullptr, nullptr, [] { is_forked = true; }), read_fork_flag())};
#endif

// Calls body(begin, end) on chunks of [0, count) of size `grain`, scheduled dynamically.
template <class Body>
void parallel_for(int64_t count, int64_t grain, int64_t threads, Body body) {
  const int workers = int(std::min(threads, (count + grain - 1) / grain));
  if (workers <= 1) return body(int64_t(0), count);
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  auto run_worker = [&] {
    try {
      for (int64_t begin; (begin = next.fetch_add(grain)) < count;) body(begin, std::min(begin + grain, count));
    } catch (const std::exception&) {
      failed = true;
    }
  };
  auto run_on_new_threads = [&] {
    std::vector<std::thread> pool;
    for (int i = 1; i < workers; ++i) pool.emplace_back(run_worker);
    run_worker();
    for (std::thread& thread : pool) thread.join();
  };
#ifdef _OPENMP
  if (is_forked) {
    run_on_new_threads();
  } else {
    // Shares torch's thread pool, whose idle threads would otherwise spin and compete for cores.
#pragma omp parallel num_threads(workers)
    run_worker();
  }
#else
  run_on_new_threads();
#endif
  if (failed) throw std::bad_alloc();
}

// An exception must not cross the C ABI, and only allocation can raise one here.
template <class Body>
int catch_exceptions(Body body) {
  try {
    body();
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
}

}  // namespace rotdet
