// The replay loop: a team of threads that runs a list of calls, one after the other.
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

// Lets threads wait for a condition on atomics. Waits within a step are too short to sleep
// through, and an idle team must not spin.
class Bell {
 public:
  template <class Condition>
  void wait(Condition holds) {
    if (holds()) return;
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
    do {
      for (int spin = 0; spin < 2000; ++spin)
        if (holds()) return;
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < patience);
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    rung_.wait(lock, holds);
    --sleepers_;
  }

  // Call this after whatever may have made a condition true.
  void ring() {
    if (sleepers_ == 0) return;
    std::lock_guard<std::mutex> lock(mutex_);
    rung_.notify_all();
  }

 private:
  std::atomic<int64_t> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable rung_;
};

// The caller leads each call, and helpers join it if they are on a CPU in time. The leader waits
// only for those that joined, so a helper whose core is busy with other work holds nothing up.
class Team {
 public:
  Team(const KernelSet& set, int64_t threads) : set_(set), threads_(threads) {
    for (int64_t index = 1; index < threads; ++index) helpers_.emplace_back([this] { help(); });
  }

  ~Team() {
    open_call_ = kClosing;
    call_opened_.ring();
    for (std::thread& helper : helpers_) helper.join();
  }

  const KernelSet& set() const { return set_; }

  // Only one thread may call this at a time.
  void run(const char* program, size_t calls, int64_t live_rows) {
    live_rows_ = live_rows;
    for (size_t i = 0; i < calls; ++i) {
      std::memcpy(&call_, program + i * sizeof call_, sizeof call_);
      claimed_ = 0;
      open_call_ = ++calls_;
      call_opened_.ring();
      work();
      open_call_ = kNone;
      helper_left_.wait([&] { return joined_ == 0; });
    }
  }

 private:
  static constexpr int64_t kNone = 0, kClosing = -1;

  void work() {
    set_.kernels[call_.kernel](call_, Thread{threads_, &claimed_, live_rows_, thread_scratch});
  }

  void help() {
    for (int64_t done = kNone, call;; done = call) {
      call_opened_.wait([&] { return call = open_call_, call != kNone && call != done; });
      if (call == kClosing) return;
      ++joined_;
      // If the call is still open, the leader will see that this thread has joined.
      if (open_call_ == call) work();
      --joined_;
      helper_left_.ring();
    }
  }

  const KernelSet& set_;
  const int64_t threads_;
  std::vector<std::thread> helpers_;
  int64_t calls_ = 0, live_rows_ = 0;
  Call call_;
  alignas(64) int64_t claimed_ = 0;
  alignas(64) std::atomic<int64_t> open_call_{kNone};
  alignas(64) std::atomic<int64_t> joined_{0};
  alignas(64) Bell call_opened_, helper_left_;
};

}  // namespace kvbaton
