// Which team computes on which core. A host's workers agree on that through a file that all map.
//
// Each core has a word with its holder's ticket, which names a team and the strength of its claim.
// Each team has a word with the time at which its lease ends, and after that its tickets count for
// nothing. So a team that is idle, frozen or dead keeps no core, and nobody ever waits for another.
// Only speed depends on the table: a lost race makes two threads share a core for one kernel.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include <utility>

#include "affinity.h"

namespace kvbaton {

class CoreTable {
 public:
  static constexpr int kMostCpus = 1024;

  // If that fails, `is_open` is false and errno says why.
  explicit CoreTable(const char* path) {
    const int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return;
    if (ftruncate(file, kBytes) == 0)
      memory_ = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
  }
  CoreTable(const CoreTable&) = delete;
  ~CoreTable() {
    if (is_open()) munmap(memory_, kBytes);
  }

  bool is_open() const { return memory_ != MAP_FAILED; }
  int64_t* holder(int cpu) const { return static_cast<int64_t*>(memory_) + cpu * kLineWords; }
  int64_t* lease(int64_t team) const { return holder(kMostCpus) + team % kMostTeams; }

 private:
  // A team is named by its leader's thread id. Only the pages that are touched take memory.
  static constexpr int64_t kMostTeams = 1 << 22, kLineWords = 8;
  static constexpr size_t kBytes = (kMostCpus * kLineWords + kMostTeams) * sizeof(int64_t);
  void* memory_ = MAP_FAILED;
};

// One team's claims in the table. Only the team's leader may call it.
class CoreClaims {
 public:
  struct Core {
    Cpus cpus;  // These are its hardware threads.
    bool is_own;
    int64_t helper_ticket = 0;  // It is 0 unless a helper of this team may compute here.
  };

  CoreClaims(const char* path, std::vector<Core> cores) : table_(path), cores_(std::move(cores)) {
    for (const Core& core : cores_)
      if (core.is_own) own_cpus_.insert(own_cpus_.end(), core.cpus.begin(), core.cpus.end());
  }

  bool is_open() const { return table_.is_open(); }
  const std::vector<Core>& cores() const { return cores_; }
  const Cpus& own_cpus() const { return own_cpus_; }
  int64_t* holder(const Core& core) const { return table_.holder(core.cpus[0]); }

  // Comes before each kernel. Returns whether it has looked at the cores anew.
  bool renew() {
    const int64_t now = now_ns();
    if (!team_) team_ = thread_id();
    set_lease(now + kKernelNs);
    const bool is_evicted = leader_core_ && load(holder(*leader_core_)) != leader_ticket_;
    if (now < review_at_ && !is_evicted) return false;
    review_at_ = now + kReviewNs;
    place_leader(now);
    for (Core& core : cores_) {
      const Claim claim = core.is_own ? kOwnHelper : kBorrowingHelper;
      core.helper_ticket = &core != leader_core_ && take(core, claim, now) ? ticket(claim) : 0;
    }
    return true;
  }

  // Comes after the last kernel of a list. The team keeps its cores while the next is prepared.
  void rest() { set_lease(now_ns() + kLingerNs); }

 private:
  // A stronger claim takes a core from a weaker one.
  enum Claim : int64_t { kBorrowingHelper = 1, kBorrowingLeader, kOwnHelper, kOwnLeader, kClaims };
  static constexpr int64_t kKernelNs = 1'000'000'000, kLingerNs = 3'000'000, kReviewNs = 100'000;

  static int64_t load(const int64_t* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
  int64_t ticket(Claim claim) const { return team_ * kClaims + claim; }
  void set_lease(int64_t end) { __atomic_store_n(table_.lease(team_), end, __ATOMIC_RELAXED); }

  bool take(const Core& core, Claim claim, int64_t now) {
    int64_t held = load(holder(core));
    if (held == ticket(claim)) return true;
    const int64_t team = held / kClaims;
    if (team != team_ && held % kClaims >= claim && load(table_.lease(team)) > now) return false;
    return __atomic_compare_exchange_n(holder(core), &held, ticket(claim), false, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED);
  }

  // The leader takes an own core before a borrowed one, and stays where it is if it can. If other
  // leaders have them all, it shares its own cores with them.
  void place_leader(int64_t now) {
    const int cpu = current_cpu();
    for (const Claim claim : {kOwnLeader, kBorrowingLeader})
      for (const bool is_here : {true, false})
        for (const Core& core : cores_)
          if (core.is_own == (claim == kOwnLeader) && contains(core.cpus, cpu) == is_here &&
              take(core, claim, now)) {
            leader_core_ = &core, leader_ticket_ = ticket(claim);
            return move_to(core.cpus);
          }
    leader_core_ = nullptr;
    move_to(own_cpus_);
  }

  CoreTable table_;
  std::vector<Core> cores_;
  Cpus own_cpus_;
  const Core* leader_core_ = nullptr;
  int64_t team_ = 0, leader_ticket_ = 0, review_at_ = 0;
};

}  // namespace kvbaton
