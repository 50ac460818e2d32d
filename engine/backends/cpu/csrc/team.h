// The replay loop: a team of threads that runs a list of calls, meeting after each one.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

#include "call.h"

namespace kvbaton {

inline void* thread_scratch(size_t size_bytes) {
  thread_local std::vector<char> memory;
  if (memory.size() < size_bytes + 64) memory.resize(2 * size_bytes + 64);
  return reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) & ~uintptr_t{63});
}

class Team {
 public:
  Team(const Kernel* kernels, int64_t threads) : kernels_(kernels), threads_(threads) {
    for (int64_t index = 1; index < threads; ++index)
      helpers_.emplace_back([this, index] {
        for (meet(); !closing_; meet()) work(index);
      });
  }

  ~Team() {
    closing_ = true;
    meet();
    for (std::thread& helper : helpers_) helper.join();
  }

  // One caller at a time, who works as the team's first thread.
  void run(const char* program, size_t calls) {
    if (calls == 0) return;
    program_ = program;
    calls_ = calls;
    meet();
    work(0);
  }

 private:
  void work(int64_t index) {
    const Thread thread{index, threads_, thread_scratch};
    // Copied, because the caller may set the next program once the last meeting is over.
    const char* const program = program_;
    const size_t calls = calls_;
    for (size_t i = 0; i < calls; ++i) {
      Call call;
      std::memcpy(&call, program + i * sizeof call, sizeof call);
      kernels_[call.kernel](call, thread);
      meet();
    }
  }

  // A barrier. Waits within a step are too short to sleep through; an idle team must not spin.
  void meet() {
    if (threads_ == 1) return;
    const uint64_t round = round_.load();
    if (++arrived_ == threads_) {
      arrived_ = 0;
      ++round_;
      if (sleepers_ > 0) {
        std::lock_guard<std::mutex> lock(mutex_);
        wake_.notify_all();
      }
      return;
    }
    const auto over = [&] { return round_.load() != round; };
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
    do {
      for (int spin = 0; spin < 2000; ++spin)
        if (over()) return;
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < patience);
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, over);
    --sleepers_;
  }

  const Kernel* const kernels_;
  const int64_t threads_;
  const char* program_ = nullptr;
  size_t calls_ = 0;
  bool closing_ = false;
  std::atomic<int64_t> arrived_{0}, sleepers_{0};
  std::atomic<uint64_t> round_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> helpers_;
};

}  // namespace kvbaton
