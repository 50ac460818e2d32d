// How the threads in a call divide its items.
#pragma once

#include "simd.h"

namespace kvbaton {
namespace {

// The items that this thread gets, in rising order: `for (int64_t item : Turns(total, thread))`.
//
// A thread claims a run of items at a time, and runs shrink towards the end. So its reads are
// sequential, and a thread that the system has held up leaves the rest to the others. So does a
// helper whose core has been taken back.
class Turns {
 public:
  Turns(int64_t total, const Thread& thread, int64_t longest_run = INT64_MAX)
      : total_(total), longest_run_(longest_run), thread_(thread) {
    if (thread.count == 1) run_end_ = total;
    else claim();
  }

  Turns begin() const { return *this; }
  int64_t end() const { return total_; }
  bool operator!=(int64_t end) const { return item_ < end; }
  int64_t operator*() const { return item_; }
  void operator++() {
    if (++item_ == run_end_ && item_ < total_) claim();
  }

 private:
  void claim() {
    if (__atomic_load_n(thread_.core_holder, __ATOMIC_RELAXED) != thread_.ticket) {
      item_ = total_;
      return;
    }
    const int64_t left = total_ - __atomic_load_n(thread_.claimed, __ATOMIC_RELAXED);
    const int64_t run = left > 0 ? lesser(left / (2 * thread_.count) + 1, longest_run_) : 1;
    item_ = __atomic_fetch_add(thread_.claimed, run, __ATOMIC_RELAXED);
    run_end_ = item_ + run;
  }

  const int64_t total_, longest_run_;
  const Thread& thread_;
  int64_t item_ = 0, run_end_ = 0;
};

KVBATON_INLINE Turns row_turns(int64_t rows, const Thread& thread) {
  return Turns(lesser(rows, thread.live_rows), thread);
}

}  // namespace
}  // namespace kvbaton
