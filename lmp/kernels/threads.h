// These helpers divide work among threads. No result depends on which thread computes it, or on how
// many there are.
#pragma once
#include "vectors.h"

extern "C" int omp_in_parallel();

static int threads = 1;

KERNEL set_threads(int count) { threads = count; }

// A kernel that is called from within a task has only that task's thread.
INLINE int free_threads() { return omp_in_parallel() ? 1 : threads; }

// Use these for loops whose threads each need working memory of their own.
#define PARALLEL _Pragma("omp parallel num_threads(threads)")
#define SHARED_LOOP _Pragma("omp for schedule(guided) nowait")

__attribute__((noinline))
static void run_tasks(i64 count, void (*run)(const void*, i64), const void* closure) {
    if (count < 2 || free_threads() == 1)
        for (i64 task = 0; task < count; task++) run(closure, task);
    else
        PARALLEL SHARED_LOOP for (i64 task = 0; task < count; task++) run(closure, task);
}

template <class F> INLINE void each_task(i64 count, const F& run) {
    // A copy of the closure can stay in registers, since no store can reach it.
    run_tasks(count, [](const void* closure, i64 task) { F(*(const F*)closure)(task); }, &run);
}
