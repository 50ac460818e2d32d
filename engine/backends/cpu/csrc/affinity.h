// Where threads run. Only Linux can say or choose that, so elsewhere these functions do nothing.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <time.h>
#include <unistd.h>
#if defined(__linux__)
#include <sys/syscall.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <vector>

namespace kvbaton {

using Cpus = std::vector<int>;

// All of a host's processes read the same clock.
inline int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

#if defined(__linux__)
inline int current_cpu() { return sched_getcpu(); }
inline int64_t thread_id() { return syscall(SYS_gettid); }

inline void pin(pthread_t thread, const Cpus& cpus) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  pthread_setaffinity_np(thread, sizeof set, &set);
}

inline Cpus pinned_to(pthread_t thread) {
  cpu_set_t set;
  Cpus cpus;
  if (pthread_getaffinity_np(thread, sizeof set, &set) == 0)
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
      if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  return cpus;
}

// It stands still while the thread is not on a CPU.
inline int64_t cpu_time_ns(pthread_t thread) {
  clockid_t clock;
  timespec time;
  if (pthread_getcpuclockid(thread, &clock) || clock_gettime(clock, &time)) return now_ns();
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}
#else
inline int current_cpu() { return 0; }
inline int64_t thread_id() { return 0; }
inline void pin(pthread_t, const Cpus&) {}
inline Cpus pinned_to(pthread_t) { return {}; }
inline int64_t cpu_time_ns(pthread_t) { return now_ns(); }
#endif

inline bool contains(const Cpus& cpus, int cpu) {
  return std::find(cpus.begin(), cpus.end(), cpu) != cpus.end();
}

// Moves the calling thread, unless it is on one of these CPUs already.
inline void move_to(const Cpus& cpus) {
  if (!contains(cpus, current_cpu())) pin(pthread_self(), cpus);
}

}  // namespace kvbaton
