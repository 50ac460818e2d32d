// The replay loop: a team of threads that runs a list of calls, one after the other.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "call.h"
#include "lending.h"

namespace kvbaton {

inline void* thread_scratch(size_t size_bytes) {
  thread_local std::vector<char> memory;
  if (memory.size() < size_bytes + 64) memory.resize(2 * size_bytes + 64);
  return reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) & ~uintptr_t{63});
}

// Returns whether a condition on atomics came true within that time. Other threads may run.
template <class Condition>
bool spin_until(Condition holds, int64_t patience_ns) {
  if (holds()) return true;
  const int64_t end = now_ns() + patience_ns;
  do {
    for (int spin = 0; spin < 2000; ++spin)
      if (holds()) return true;
    std::this_thread::yield();
  } while (now_ns() < end);
  return false;
}

// Lets a thread sleep until a condition on atomics holds.
class Bell {
 public:
  template <class Condition>
  void sleep_until(Condition holds) {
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
// only for those that joined, and one that is preempted after that finishes on the leader's CPU.
// So a helper whose core is busy with other work holds nothing up.
//
// A team that shares cores with others has a helper for each of those cores. Such a helper works
// only while the team holds its core: see lending.h.
class Team {
 public:
  Team(const KernelSet& set, int64_t threads) : set_(set), threads_(threads) { start_helpers(); }
  ~Team() { stop_helpers(); }

  const KernelSet& set() const { return set_; }
  double borrowed_s() const { return borrowed_ns_ * 1e-9; }

  // Any thread may call this, and it counts from the next `run`. Null ends the sharing.
  void share_cores(std::unique_ptr<CoreClaims> claims) {
    std::lock_guard<std::mutex> lock(next_claims_mutex_);
    next_claims_ = std::move(claims);
  }

  // Only one thread may call this at a time.
  void run(const char* program, size_t calls, int64_t live_rows) {
    adopt_next_claims();
    live_rows_ = live_rows;
    for (size_t i = 0; i < calls; ++i) {
      if (claims_ && claims_->renew()) follow_claims();
      std::memcpy(&call_, program + i * sizeof call_, sizeof call_);
      claimed_ = 0;
      open_call_ = ++calls_;
      for (Helper* helper : active_) helper->bell.ring();
      const int64_t started = borrowed_cores_ ? now_ns() : 0;
      work(&kAlwaysHeld, kAlwaysHeld);
      open_call_ = kNone;
      await_helpers();
      if (borrowed_cores_) borrowed_ns_ += borrowed_cores_ * (now_ns() - started);
      if (is_leader_borrowing_) std::this_thread::yield();  // As its helpers do.
    }
    if (claims_) claims_->rest();
  }

 private:
  static constexpr int64_t kNone = 0, kClosing = -1, kAlwaysHeld = 1;
  // Waits within a step are too short to sleep through, but an idle team must not spin.
  static constexpr int64_t kIdleNs = 500'000;
  // A helper that gets no CPU time for this long counts as preempted.
  static constexpr int64_t kPreemptedNs = 40'000;

  struct alignas(64) Helper {
    const int64_t* holder = &kAlwaysHeld;  // It may work while this word equals its ticket.
    std::atomic<int64_t> ticket{kAlwaysHeld};
    Cpus cpus;  // With none, it runs wherever the process may.
    bool is_borrowing = false;
    std::atomic<bool> has_joined{false};
    int64_t cpu_time_ns = 0;  // The leader last saw this.
    Bell bell;
    std::thread thread;

    bool has_core() const { return ticket && __atomic_load_n(holder, __ATOMIC_RELAXED) == ticket; }
  };

  void work(const int64_t* holder, int64_t ticket) {
    const int64_t count = 1 + active_.size();
    set_.kernels[call_.kernel](call_,
                               Thread{count, &claimed_, holder, ticket, live_rows_, thread_scratch});
  }

  void help(Helper& self) {
    for (int64_t done = kNone, call;; done = call) {
      bool is_called = false;
      const auto listen = [&] {
        call = open_call_;
        return is_called = call == kClosing || (call != kNone && call != done && self.has_core());
      };
      spin_until([&] { return listen() || !self.has_core(); }, kIdleNs);
      if (!is_called) self.bell.sleep_until(listen);
      if (call == kClosing) return;
      if (!self.cpus.empty()) move_to(self.cpus);  // Its whole process may have been pinned since.
      self.has_joined = true;
      ++joined_;
      // If the call is still open, the leader will see that this thread has joined.
      if (open_call_ == call && self.has_core()) work(self.holder, self.ticket);
      --joined_;
      self.has_joined = false;
      helper_left_.ring();
      // The owner's other threads, which move frames and tokens, need not wait for a time slice.
      if (self.is_borrowing) std::this_thread::yield();
    }
  }

  void await_helpers() {
    const auto have_left = [&] { return joined_ == 0; };
    std::vector<std::pair<pthread_t, Cpus>> moved;
    for (bool is_first = true; !spin_until(have_left, kPreemptedNs); is_first = false) {
      for (Helper& helper : helpers_) {
        if (!helper.has_joined) continue;
        const pthread_t thread = helper.thread.native_handle();
        const int64_t before = std::exchange(helper.cpu_time_ns, cpu_time_ns(thread));
        if (is_first || before != helper.cpu_time_ns) continue;
        moved.emplace_back(thread, pinned_to(thread));
        pin(thread, {current_cpu()});
      }
      if (!moved.empty()) helper_left_.sleep_until(have_left);
    }
    for (const auto& [thread, cpus] : moved) pin(thread, cpus);
  }

  void follow_claims() {
    active_.clear();
    borrowed_cores_ = is_leader_borrowing_ = !contains(claims_->own_cpus(), current_cpu());
    for (size_t index = 0; index < helpers_.size(); ++index) {
      const CoreClaims::Core& core = claims_->cores()[index];
      Helper& helper = helpers_[index];
      if (helper.ticket != core.helper_ticket) helper.ticket = core.helper_ticket;
      if (!core.helper_ticket) continue;
      active_.push_back(&helper);
      borrowed_cores_ += !core.is_own;
    }
  }

  void adopt_next_claims() {
    std::unique_lock<std::mutex> lock(next_claims_mutex_, std::try_to_lock);
    if (!lock || !next_claims_) return;
    std::unique_ptr<CoreClaims> next = *std::exchange(next_claims_, std::nullopt);
    if (!next && !claims_) return;
    stop_helpers();
    claims_ = std::move(next);
    borrowed_cores_ = is_leader_borrowing_ = false;
    if (claims_) pin(pthread_self(), claims_->own_cpus());
    start_helpers();
  }

  void start_helpers() {
    open_call_ = kNone;
    for (size_t index = 0; index < (claims_ ? claims_->cores().size() : threads_ - 1); ++index) {
      Helper& helper = helpers_.emplace_back();
      if (claims_) {
        const CoreClaims::Core& core = claims_->cores()[index];
        helper.holder = claims_->holder(core), helper.ticket = 0, helper.cpus = core.cpus;
        helper.is_borrowing = !core.is_own;
      } else {
        active_.push_back(&helper);
      }
      helper.thread = std::thread([this, &helper] { help(helper); });
      if (claims_) pin(helper.thread.native_handle(), helper.cpus);
    }
  }

  void stop_helpers() {
    open_call_ = kClosing;
    for (Helper& helper : helpers_) helper.bell.ring();
    for (Helper& helper : helpers_) helper.thread.join();
    helpers_.clear();
    active_.clear();
  }

  const KernelSet& set_;
  const int64_t threads_;
  std::unique_ptr<CoreClaims> claims_;
  std::optional<std::unique_ptr<CoreClaims>> next_claims_;
  std::mutex next_claims_mutex_;
  std::deque<Helper> helpers_;
  std::vector<Helper*> active_;  // These may join the open call.
  int64_t calls_ = 0, live_rows_ = 0, borrowed_cores_ = 0;
  bool is_leader_borrowing_ = false;
  std::atomic<int64_t> borrowed_ns_{0};
  Call call_;
  alignas(64) int64_t claimed_ = 0;
  alignas(64) std::atomic<int64_t> open_call_{kNone};
  alignas(64) std::atomic<int64_t> joined_{0};
  alignas(64) Bell helper_left_;
};

}  // namespace kvbaton
