// The backward pass of attention recomputes the attention weights, one tile of scores at a time.
#pragma once
#include "attention.h"
#include "rows.h"

// This is the backward pass of `prepare`. It overwrites `d`, the gradient of that one's output.
static void prepare_backward(real* d_qkv, float* d_norm, float* d, const Heads h, i64 at,
                             i64 position, i64 count, const float* norm, float factor) {
    i64 half = h.width / 2;
    float scales[PANEL], radials[PANEL];
    for (i64 t = 0; t < count; t++)
        scales[t] = norm ? inverse_rms(h.qkv + at + t * h.stride(), h.width, h.eps) : 1;
    for (i64 t = 0; t < count; t++) {
        const real* x = h.qkv + at + t * h.stride();
        float *own = d + t * h.width, scale = scales[t] * factor;
        vec along = {};
        for (i64 i = 0, j = half; i < half; i += LANES, j += LANES) {
            auto [cos, sin] = h.rotation(position + t, i);
            vec a = (load(own + i) * cos + load(own + j) * sin) * scale;
            vec b = (load(own + j) * cos - load(own + i) * sin) * scale;
            if (norm) {
                store(d_norm + i, load(d_norm + i) + a * load(x + i));
                store(d_norm + j, load(d_norm + j) + b * load(x + j));
                a *= load(norm + i), b *= load(norm + j);
                along += a * load(x + i) + b * load(x + j);
            }
            store(own + i, a), store(own + j, b);
        }
        radials[t] = sum(along) * scales[t] * scales[t] * (1.f / h.width);
    }
    for (i64 t = 0; t < count; t++, at += h.stride(), d += h.width)
        for (i64 i = 0; i < h.width; i += LANES)
            store(d_qkv + at + i, load(d + i) - load(h.qkv + at + i) * radials[t]);
}

// One thread's working memory. It takes one key-value head of one sequence at a time.
struct Backward {
    static constexpr i64 SQUARE = PANEL * PANEL, SIDE = PANEL / PER_WORD;

    const Heads h;
    real* d_qkv;
    const real *d_out, *out;
    const float* log_totals;

    const i64 width = h.width, padded = h.padded(), depth = width / PER_WORD;
    Scratch<real> keys{padded * width}, values{padded * width};
    Scratch<real> queries{PANEL * width}, d_mixed{PANEL * width}, weights{SQUARE}, d_scores{SQUARE};
    // A "panel" is packed to be summed over features, and "rows" to be summed over tokens.
    Scratch<word> q_panel{PANEL * depth}, d_mixed_panel{PANEL * depth};
    Scratch<word> q_rows{PANEL * depth}, d_mixed_rows{PANEL * depth};
    Scratch<word> key_rows{padded * depth}, d_score_rows{padded * SIDE};
    Scratch<float> d_keys{padded * width}, d_values{padded * width}, d_queries{PANEL * width};
    Scratch<float> scores{SQUARE}, d_weights{SQUARE};

    void start(i64 row, i64 kv) {
        prepare_keys(keys, h, h.k_at(row, kv));
        pack_rows<real>(key_rows, keys, width, padded, width, padded / PER_WORD);
        gather(values, h.qkv + h.v_at(row, kv), h.stride(), h.length, padded, width);
        clear<float>(d_keys, padded * width), clear<float>(d_values, padded * width);
    }

    // Compute the gradients for the PANEL queries from position `first` on.
    void attend(float* d_q_norm, i64 row, i64 head, i64 first) {
        i64 count = least(PANEL, h.length - first), q_at = h.q_at(row, first, head);
        prepare_queries(queries, h, q_at, first, count);
        gather(d_mixed, d_out + h.out_at(row, first, head), h.heads * width, count, PANEL, width);
        pack_columns<real>(q_panel, queries, width);
        pack_columns<real>(d_mixed_panel, d_mixed, width);
        pack_rows<real>(q_rows, queries, width, PANEL, width, SIDE);
        pack_rows<real>(d_mixed_rows, d_mixed, width, PANEL, width, SIDE);

        // The weighted mean of a query's `d_weights`, which its output gives without the weights.
        float means[PANEL] = {};
        for (i64 t = 0; t < count; t++)
            means[t] = dot(d_mixed + t * width, out + h.out_at(row, first + t, head), width);
        i64 seen = h.seen(row, first);
        for (i64 key = 0; key < seen; key += PANEL)
            square(row, key, key + PANEL == seen, log_totals + h.totals_at(row, head) + first,
                   means);

        product<float>(d_queries, width, PANEL, transposed(d_score_rows),
                       {key_rows, width, seen / PER_WORD, padded / PER_WORD});
        prepare_backward(d_qkv, d_q_norm, d_queries, h, q_at, first, count, h.q_norm, h.q_scale());
    }

    // Handle one tile: those queries, and the PANEL keys from position `key` on.
    void square(i64 row, i64 key, bool last, const float* log_total, const float* means) {
        i64 start = key * width;
        product<float>(scores, PANEL, PANEL, by_rows(keys + start, width), {q_panel, PANEL, depth});
        product<float>(d_weights, PANEL, PANEL, by_rows(values + start, width),
                       {d_mixed_panel, PANEL, depth});
        if (last) hide_unseen(scores, h, row);
        const float *score = scores, *d_weight = d_weights;
        real *weight = weights, *d_score = d_scores;
        for (i64 at = 0; at < SQUARE; at += LANES) {
            i64 lane = at & (PANEL - 1);
            vec share = exp_negative(load(score + at) - load(log_total + lane));
            store(weight + at, share);
            store(d_score + at, share * (load(d_weight + at) - load(means + lane)));
        }
        pack_rows(d_score_rows + key * SIDE, d_score, PANEL, PANEL, PANEL, SIDE);
        product(d_values + start, width, PANEL, by_rows(weight, PANEL),
                {d_mixed_rows, width, SIDE}, true);
        product(d_keys + start, width, PANEL, by_rows(d_score, PANEL), {q_rows, width, SIDE}, true);
    }

    void finish(float* d_k_norm, i64 row, i64 kv) {
        for (i64 t = 0; t < h.length; t += PANEL)
            prepare_backward(d_qkv, d_k_norm, d_keys + t * width, h,
                             h.k_at(row, kv) + t * h.stride(), t, least(PANEL, h.length - t),
                             h.k_norm, 1);
        for (i64 t = 0; t < h.length; t++)
            copy(d_qkv + h.v_at(row, kv) + t * h.stride(), d_values + t * width, width);
    }
};

// The gradients of the norm weights are null without QK-norm.
KERNEL attention_backward(real* d_qkv, float* d_q_norm, float* d_k_norm, const real* d_out,
                          const real* out, const float* log_totals, const Heads& h) {
    i64 width = h.width, tasks = h.batch * h.kv_heads;
    Scratch<float> d_q_shares(tasks * width), d_k_shares(tasks * width);
    clear<float>(d_q_shares, tasks * width), clear<float>(d_k_shares, tasks * width);
    share_tasks(tasks, [&](Queue& queue) {
        Backward work{h, d_qkv, d_out, out, log_totals};
        EACH_TAKEN(task, queue) {
            i64 row = task / h.kv_heads, kv = task % h.kv_heads;
            work.start(row, kv);
            for (i64 head = kv * h.group(); head < (kv + 1) * h.group(); head++)
                for (i64 first = 0; first < h.length; first += PANEL)
                    work.attend(d_q_shares + task * width, row, head, first);
            work.finish(d_k_shares + task * width, row, kv);
        }
    });
    if (!d_q_norm) return;
    sum_rows(d_q_norm, d_q_shares, tasks, width), sum_rows(d_k_norm, d_k_shares, tasks, width);
}
