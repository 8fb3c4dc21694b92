// Sharing tasks of a few microseconds among the cores.
#pragma once

#include <functional>

namespace jaxrl {

// The most threads that work on one call, the caller's included, and whether workers may be borrowed.
void SetThreads(int count, bool borrows);

// While this lives, calls on its thread borrow their workers from another pool, if that has threads to spare.
//
// A thread of our own would compete for a core with those that XLA wakes for each small operation. And a thread that
// is borrowed from XLA is one that it cannot hand such operations to.
class Lender {
 public:
  Lender();
  virtual long Threads() const = 0;
  virtual void Schedule(std::function<void()> work) = 0;

 protected:
  ~Lender();
};

void RunTasks(long count, void (*run)(const void* context, long index), const void* context);

// Calls `task(0)` to `task(count - 1)`, with denormal numbers flushed to zero as in XLA, and returns when all are done.
// The caller does every task that no worker has begun, so a nested or concurrent call simply runs on its own thread.
template <typename Task>
void ParallelFor(long count, const Task& task) {
  RunTasks(
      count, [](const void* context, long index) { (*static_cast<const Task*>(context))(index); }, &task);
}

}  // namespace jaxrl
