#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

namespace jaxrl {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Waking a thread takes longer than a task, so a worker polls for this long after its last one before it sleeps.
constexpr auto kPolling = 500us;
// A worker that had its core taken for a quarter of this long is in another thread's way. It then stands aside, for
// twice as long each time that this happens again. Time that it yielded does not count: between the calls of a Python
// loop, the program's other threads run then.
constexpr auto kWindow = 4ms, kShortestRest = 2ms, kLongestRest = 512ms;

#if defined(__x86_64__)
constexpr uint64_t kFlushToZero = 0x8040;
uint64_t FloatMode() { return __builtin_ia32_stmxcsr(); }
void SetFloatMode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
void Relax() { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushToZero = 1 << 24;
uint64_t FloatMode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void Relax() { asm volatile("yield"); }
#else
#error "The kernels are for x86-64 and 64-bit Arm."
#endif

class FlushingDenormals {
 public:
  FlushingDenormals() : before_(FloatMode()) {
    if (~before_ & kFlushToZero) SetFloatMode(before_ | kFlushToZero);
  }
  ~FlushingDenormals() {
    if (~before_ & kFlushToZero) SetFloatMode(before_);
  }

 private:
  uint64_t before_;
};

std::chrono::nanoseconds ThreadTime() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

#ifdef __linux__
int CurrentCore() { return sched_getcpu(); }

// The scheduler often wakes a thread on a core that is busy, and is slow to move it to an idle one.
void LeaveCore(int core) {
  cpu_set_t allowed;
  if (core < 0 || core != CurrentCore() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int CurrentCore() { return -1; }
void LeaveCore(int) {}
#endif

thread_local Lender* current_lender = nullptr;

class Pool {
 public:
  // False if another call has the pool.
  bool TryRun(long count, int threads, Lender* lender, void (*run)(const void*, long), const void* context) {
    if (is_taken_.load(std::memory_order_relaxed) || is_taken_.exchange(true, std::memory_order_acquire)) return false;
    calls_.fetch_add(1, std::memory_order_relaxed);
    run_ = run, context_ = context;
    callers_core_.store(CurrentCore(), std::memory_order_relaxed);
    unclaimed_.store(uint64_t{1} << 32 | count);
    const long helpers = std::min<long>(count, threads) - 1;
    lender ? Borrow(*lender, helpers) : Recruit(helpers);

    long own = 0;
    for (long index = 0; index >= 0; index = Claim(/*from_front=*/true)) run(context, index), ++own;
    // A worker that lost its core in the middle of a task may need this one.
    for (long polls = 0; finished_.load(std::memory_order_acquire) != count - own; ++polls) {
      polls < 4000 ? Relax() : std::this_thread::yield();
    }
    finished_.store(0, std::memory_order_relaxed);
    is_taken_.store(false, std::memory_order_release);
    return true;
  }

 private:
  void Recruit(long helpers) {
    while (workers_ < helpers && Start()) ++workers_;
    const long asleep = asleep_.load();
    if (const long missing = std::min(asleep, helpers - (workers_ - asleep)); missing > 0) Wake(missing);
  }

  void Borrow(Lender& lender, long helpers) {
    if (borrowed_ >= helpers || Clock::now() < resting_until_.load()) return;
    for (const long most = std::min(helpers, lender.Threads() - 1); borrowed_ < most;) {
      ++borrowed_;
      lender.Schedule([this, caller = std::this_thread::get_id()] {
        // If no other thread was free, the caller finds this in its own queue, ahead of the rest of its program.
        const auto rest = std::this_thread::get_id() == caller ? kShortestRest : Work(/*is_borrowed=*/true);
        resting_until_ = Clock::now() + rest;
        --borrowed_;
      });
    }
  }

  bool Start() {
    sigset_t all, before;  // Signals are for the program's own threads.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_started = true;
    try {
      std::thread([this] {
        for (;;) {
          const auto rest = Work(/*is_borrowed=*/false);
          const auto calls = calls_.load(std::memory_order_relaxed);
          std::this_thread::sleep_for(rest);
          // On a busy machine every poll ends in a rest, so a rest in which no call came must lead to sleep too.
          if (!rest.count() || calls == calls_.load(std::memory_order_relaxed)) Sleep();
        }
      }).detach();
    } catch (const std::system_error&) {
      has_started = false;
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return has_started;
  }

  // A task's index, or -1. Taking from opposite ends gives a thread the same rows in the backward pass as in the
  // forward pass, and they are still in its cache.
  long Claim(bool from_front) {
    for (uint64_t range = unclaimed_.load();;) {
      const long begin = range >> 32, end = range & 0xffffffff;
      if (begin >= end) return -1;
      if (unclaimed_.compare_exchange_weak(range, from_front ? range + (uint64_t{1} << 32) : range - 1)) {
        return from_front ? begin : end - 1;
      }
    }
  }

  void Wake(long count) {
    // Only trying, since the lock's holder may have no core. The next call tries again.
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    asleep_ -= count, wakeups_ += count;
    lock.unlock();
    while (count--) wakeup_.notify_one();
  }

  void Sleep() {
    std::unique_lock lock(mutex_);
    ++asleep_;
    wakeup_.wait(lock, [this] { return wakeups_ > 0; });
    --wakeups_;
  }

  // Does tasks until none come, or until it is in the way. Returns how long it should then stand aside.
  std::chrono::milliseconds Work(bool is_borrowed) {
    FlushingDenormals flushing;
    Clock::duration busy{};
    for (const auto arrived = Clock::now();;) {
      LeaveCore(callers_core_.load(std::memory_order_relaxed));
      const auto began = Clock::now();
      const auto used_before = ThreadTime();
      Clock::duration yielded{};
      const bool is_idle = Serve(began + kWindow, busy, yielded);
      const auto now = Clock::now();
      const auto lost = now - began - yielded - (ThreadTime() - used_before);
      // If the tasks are a small part of the program, as beside convolutions, XLA has more use for its thread.
      const bool is_wasted = is_borrowed && 5 * busy < now - arrived;
      const auto rest = rest_.load();
      if (is_wasted || lost > std::max<Clock::duration>(now - began, kWindow) / 4) {
        rest_ = std::min(2 * rest, kLongestRest);
        return rest;
      }
      rest_ = std::max(rest * 7 / 8, kShortestRest);
      if (is_idle) return 0ms;
    }
  }

  // Does tasks until the deadline, and adds up how it spent the time. True if it stopped because none came.
  bool Serve(Clock::time_point deadline, Clock::duration& busy, Clock::duration& yielded) {
    for (auto now = Clock::now(), active = now; now < deadline; now = Clock::now()) {
      if (now - active > kPolling) return true;
      if (now - active > kPolling / 10) {
        std::this_thread::yield();
        LeaveCore(callers_core_.load(std::memory_order_relaxed));
        const auto before = std::exchange(now, Clock::now());
        yielded += now - before;
      }
      for (int polls = 0; polls < 16; ++polls, Relax()) {
        if (const long index = Claim(/*from_front=*/false); index >= 0) {
          run_(context_, index);
          finished_.fetch_add(1, std::memory_order_release);
          active = Clock::now();
          busy += active - now;
          break;
        }
      }
    }
    return false;
  }

  // Each group has a cache line of its own. `run_` and `context_` hold for as long as a claimed task is unfinished.
  alignas(128) std::atomic<uint64_t> unclaimed_{0};  // The range's begin in the upper half, and its end in the lower.
  void (*run_)(const void*, long) = nullptr;
  const void* context_ = nullptr;
  std::atomic<int> callers_core_{-1};
  alignas(128) std::atomic<long> finished_{0};  // By workers.
  alignas(128) std::atomic<bool> is_taken_{false};
  long workers_ = 0, wakeups_ = 0;
  std::atomic<long> asleep_{0}, borrowed_{0}, calls_{0};
  std::atomic<Clock::time_point> resting_until_{};
  std::atomic<std::chrono::milliseconds> rest_{kShortestRest};
  std::mutex mutex_;
  std::condition_variable wakeup_;
};

std::atomic<int> most_threads{1};
std::atomic<bool> may_borrow{false};

// It is never destroyed, since its workers outlive `main`. The child of a fork has none of them, and gets a new one.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void SetThreads(int count, bool borrows) { most_threads = count, may_borrow = borrows; }

Lender::Lender() { current_lender = this; }
Lender::~Lender() { current_lender = nullptr; }

void RunTasks(long count, void (*run)(const void*, long), const void* context) {
  FlushingDenormals flushing;
  const int threads = most_threads.load(std::memory_order_relaxed);
  if (count > 1 && count <= INT32_MAX && threads > 1) {
    Lender* lender = may_borrow && current_lender && current_lender->Threads() > 1 ? current_lender : nullptr;
    if (pool->TryRun(count, threads, lender, run, context)) return;
  }
  for (long index = 0; index < count; ++index) run(context, index);
}

}  // namespace jaxrl
