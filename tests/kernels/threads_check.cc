// Checks the thread pool by itself, since JAX does not survive a fork. It prints what failed.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "threads.h"

using jaxrl::ParallelFor;

void Check(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", what);
  _exit(1);
}

void EachTaskRunsOnce() {
  for (long round = 0; round < 3000; ++round) {
    std::vector<int> runs(round % 9 * 3);
    ParallelFor(round % 9, [&](long i) { ParallelFor(3, [&](long j) { ++runs[3 * i + j]; }); });
    for (int count : runs) Check(count == 1, "a task did not run once");
  }
}

// The id of a worker that took a task, and flushed denormal numbers in it.
pid_t Worker() {
  const pid_t caller = gettid();
  std::atomic<pid_t> worker{0};
  for (int round = 0; round < 10000 && !worker; ++round) {
    ParallelFor(2, [&](long) {
      volatile float tiny = 1e-30f;
      Check(tiny * 1e-10f == 0, "a task kept a denormal number");
      gettid() == caller ? void(usleep(1000)) : void(worker = gettid());
    });
  }
  Check(worker, "no worker took a task");
  return worker;
}

// Its state and how often it has been scheduled, neither of which changes while it sleeps.
std::string Activity(pid_t thread) {
  std::ifstream status("/proc/self/task/" + std::to_string(thread) + "/status");
  std::string lines;
  for (std::string line; std::getline(status, line);) {
    if (line.find("State") == 0 || line.find("ctxt_switches") != line.npos) lines += line;
  }
  return lines;
}

void FallsAsleep(pid_t worker) {
  for (int round = 0; round < 20; ++round) {
    const std::string before = Activity(worker);
    usleep(600000);  // Longer than a worker ever stands aside.
    if (before.find("sleeping") != before.npos && Activity(worker) == before) return;
  }
  Check(false, "an idle worker did not sleep");
}

// Lends a new thread each time, and gets it back when the work ends.
struct Lender final : jaxrl::Lender {
  std::vector<std::thread> lent;
  long Threads() const override { return 2; }
  void Schedule(std::function<void()> work) override { lent.emplace_back(std::move(work)); }
};

void BorrowsAndGivesBack() {
  Lender lender;
  EachTaskRunsOnce();
  Worker();
  Check(std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}) <= 3, "it has threads of its own");
  Check(!lender.lent.empty(), "no worker was borrowed");
  for (std::thread& thread : lender.lent) thread.join();
}

int main() {
  jaxrl::SetThreads(9, true);
  BorrowsAndGivesBack();
  jaxrl::SetThreads(3, true);
  std::thread rival(EachTaskRunsOnce);
  EachTaskRunsOnce();
  rival.join();
  FallsAsleep(Worker());
  Worker();

  // The fork comes while another thread is in the middle of a call.
  std::atomic<bool> is_inside{false}, may_leave{false};
  std::thread busy([&] {
    ParallelFor(2, [&](long) {
      for (is_inside = true; !may_leave;) usleep(100);
    });
  });
  while (!is_inside) usleep(100);
  const pid_t child = fork();
  may_leave = true;
  if (child) busy.join();
  EachTaskRunsOnce();
  Worker();
  if (!child) _exit(0);
  int status = 1;
  Check(waitpid(child, &status, 0) == child && status == 0, "the child of a fork failed");
}
