// These helpers divide work among threads. No result depends on which thread computes it, or on how
// many there are.
#pragma once
#include "vectors.h"

static int threads = 1;

KERNEL set_threads(int count) { threads = count; }

using Job = void (*)(const void*);

#ifdef _OPENMP  // GCC's OpenMP shares its threads with torch.
extern "C" int omp_in_parallel();

INLINE bool within_job() { return omp_in_parallel(); }

static void on_all_threads(Job job, const void* closure) {
    _Pragma("omp parallel num_threads(threads)") job(closure);
}
#else
#include "pool.h"
#endif

// A kernel that is called from within a task has only that task's thread.
INLINE int free_threads() { return within_job() ? 1 : threads; }

// The threads take runs of tasks from this, which get shorter towards the end.
struct Queue {
    i64 count, takers, taken = 0;

    __attribute__((noinline)) bool take(i64& first, i64& end) {
        first = __atomic_load_n(&taken, __ATOMIC_RELAXED);
        do end = first + ceil_div(count - first, takers);
        while (!__atomic_compare_exchange_n(&taken, &first, end, true, __ATOMIC_RELAXED,
                                            __ATOMIC_RELAXED));
        return first < end;
    }
};

#define EACH_TAKEN(task, queue) \
    for (i64 task = 0, end = 0; task < end || queue.take(task, end); task++)

// Call `work(queue)` on every thread. Use this where each thread needs working memory of its own.
template <class F> INLINE void share_tasks(i64 count, const F& work) {
    Queue queue{count, count < 2 ? 1 : free_threads()};
    auto run = [&] { work(queue); };
    Job job = [](const void* closure) { (*(decltype(run)*)closure)(); };
    queue.takers > 1 ? on_all_threads(job, &run) : job(&run);
}

__attribute__((noinline))
static void run_tasks(i64 count, void (*run)(const void*, i64), const void* closure) {
    share_tasks(count, [=](Queue& queue) { EACH_TAKEN(task, queue) run(closure, task); });
}

template <class F> INLINE void each_task(i64 count, const F& run) {
    // A copy of the closure can stay in registers, since no store can reach it.
    run_tasks(count, [](const void* closure, i64 task) { F(*(const F*)closure)(task); }, &run);
}
