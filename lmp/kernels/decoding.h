// Attention over a key-value cache, one query at a time.
#pragma once
#include "attention.h"

struct Past {
    real* store;         // [2][batch][kv_heads][capacity][width]: keys, then values.
    const i64* padding;  // The number of padding slots that each sequence starts with.
    i64 length, capacity;
};

// `weights` is working memory for `count + LANES` values.
static void attend(real* out, const real* query, const real* keys, const real* values,
                   float* weights, i64 count, i64 width) {
    // Keys and values are rarely in the CPU's cache, and their runs are too short for its
    // prefetcher.
    constexpr i64 LINE = 64 / sizeof(real), KEYS_AHEAD = 8;
    for (i64 t = 0; t < count; t++) {
        for (i64 at = t * width; at < (t + 1) * width; at += LINE) {
            __builtin_prefetch(keys + at + KEYS_AHEAD * width);
            __builtin_prefetch(values + at);
        }
        weights[t] = dot(query, keys + t * width, width);
    }

    store(weights + count, splat(-INF));
    vec tops = splat(-INF), totals = {};
    for (i64 t = 0; t < count; t += LANES) tops = larger(tops, load(weights + t));
    for (i64 t = 0; t < count; t += LANES) {
        vec weight = exp_negative(load(weights + t) - largest(tops));
        store(weights + t, weight);
        totals += weight;
    }

    for (i64 i = 0; i < width; i += 2 * LANES) {
        vec first = {}, second = {};
        for (i64 t = 0; t < count; t++) {
            first += weights[t] * load(values + t * width + i);
            second += weights[t] * load(values + t * width + i + LANES);
        }
        store(out + i, first / sum(totals)), store(out + i + LANES, second / sum(totals));
    }
}

// Add each new token to the cache, and let it attend to what is there.
KERNEL attention_cached(real* out, const Past& past, const Heads& h) {
    i64 width = h.width, tasks = h.batch * h.kv_heads;
    each_task(tasks, [&](i64 task) {
        i64 row = task / h.kv_heads, kv = task % h.kv_heads;
        Scratch<real> query(width);
        Scratch<float> weights(past.length + h.length + LANES);
        for (i64 t = 0, slot = past.length; t < h.length; t++, slot++) {
            // A padding token attends only to itself.
            i64 first = least(past.padding[row], slot), position = slot - first;
            real* keys = past.store + (task * past.capacity + first) * width;
            real* values = keys + tasks * past.capacity * width;
            i64 token = t * h.stride(), newest = position * width;
            prepare(keys + newest, h, h.k_at(row, kv) + token, position, 1, h.k_norm, 1);
            gather(values + newest, h.qkv + h.v_at(row, kv) + token, 0, 1, 1, width);
            for (i64 head = kv * h.group(); head < (kv + 1) * h.group(); head++) {
                prepare(query, h, h.q_at(row, t, head), position, 1, h.q_norm, h.q_scale());
                attend(out + h.out_at(row, t, head), query, keys, values, weights, position + 1,
                       width);
            }
        }
    });
}
