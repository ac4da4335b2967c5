// These threads stand in for OpenMP, which Apple's Clang lacks. They sleep between jobs.
#pragma once
#include <pthread.h>

static thread_local bool has_job = false;

INLINE bool within_job() { return has_job; }

static struct Pool {
    pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER, lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t posted = PTHREAD_COND_INITIALIZER, finished = PTHREAD_COND_INITIALIZER;
    Job job = nullptr;
    const void* closure = nullptr;
    int size = 0, places = 0, busy = 0;
} pool;

static void* serve_pool(void*) {
    has_job = true;
    pthread_mutex_lock(&pool.lock);
    for (;;) {
        while (!pool.places) pthread_cond_wait(&pool.posted, &pool.lock);
        pool.places--, pool.busy++;
        pthread_mutex_unlock(&pool.lock);
        pool.job(pool.closure);
        pthread_mutex_lock(&pool.lock);
        if (!--pool.busy) pthread_cond_signal(&pool.finished);
    }
}

static void on_all_threads(Job job, const void* closure) {
    pthread_mutex_lock(&pool.caller), pthread_mutex_lock(&pool.lock);
    pthread_t id;
    while (pool.size < threads - 1 && !pthread_create(&id, nullptr, serve_pool, nullptr))
        pool.size++;
    pool.job = job, pool.closure = closure, pool.places = threads - 1;
    pthread_cond_broadcast(&pool.posted), pthread_mutex_unlock(&pool.lock);

    has_job = true, job(closure), has_job = false;

    // The queue is empty now, so a thread that has not woken yet is not waited for.
    pthread_mutex_lock(&pool.lock);
    pool.places = 0;
    while (pool.busy) pthread_cond_wait(&pool.finished, &pool.lock);
    pthread_mutex_unlock(&pool.lock), pthread_mutex_unlock(&pool.caller);
}
