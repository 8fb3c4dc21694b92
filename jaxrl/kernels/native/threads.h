// Sharing tasks of a few microseconds among the cores.
#pragma once

namespace jaxrl {

// The most threads that work on one call, the caller's included.
void SetThreads(int count);

void RunTasks(long count, void (*run)(const void* context, long index), const void* context);

// Calls `task(0)` to `task(count - 1)`, with denormal numbers flushed to zero as in XLA, and returns when all are done.
// The caller does every task that no worker has begun, so a nested or concurrent call simply runs on its own thread.
template <typename Task>
void ParallelFor(long count, const Task& task) {
  RunTasks(
      count, [](const void* context, long index) { (*static_cast<const Task*>(context))(index); }, &task);
}

}  // namespace jaxrl
