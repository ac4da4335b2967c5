// Causal attention, with QK-norm and rotary positions applied as queries and keys are read.
// Queries go PANEL at a time, and scores are held as [key][query], so that each query has a vector
// lane to itself and softmax never adds across lanes.
#pragma once
#include "matmul.h"
#include "rows.h"

// The layout of qkv[batch][length][heads + 2 kv_heads][width], and how its heads are prepared.
struct Heads {
    const real* qkv;
    const float *q_gain, *k_gain;  // Both null without QK-norm.
    const float* turns;            // [position][width]: cosines, then sines.
    i64 batch, length, heads, kv_heads, width;
    float eps;

    i64 stride() const { return (heads + 2 * kv_heads) * width; }
    i64 group() const { return heads / kv_heads; }
    i64 padded() const { return ceil_div(length, PANEL) * PANEL; }
    float q_scale() const { return 1 / __builtin_sqrtf(width); }
    i64 q_at(i64 row, i64 t, i64 head) const { return (row * length + t) * stride() + head * width; }
    i64 k_at(i64 row, i64 head) const { return q_at(row, 0, heads + head); }
    i64 v_at(i64 row, i64 head) const { return k_at(row, kv_heads + head); }
    i64 out_at(i64 row, i64 t, i64 head) const { return ((row * length + t) * heads + head) * width; }
};

// Normalise, rotate and scale one head of up to PANEL tokens, of which the first is at `position`.
static void prepare(real* out, const Heads h, i64 at, i64 position, i64 count, const float* gain,
                    float factor) {
    i64 half = h.width / 2;
    float scales[PANEL];
    for (i64 t = 0; t < count; t++)
        scales[t] = gain ? factor * inverse_rms(h.qkv + at + t * h.stride(), h.width, h.eps) : factor;
    for (i64 t = 0; t < count; t++, out += h.width) {
        const real* x = h.qkv + at + t * h.stride();
        const float* turn = h.turns + (position + t) * h.width;
        for (i64 i = 0, j = half; i < half; i += LANES, j += LANES) {
            vec a = load(x + i) * scales[t], b = load(x + j) * scales[t];
            if (gain) a *= load(gain + i), b *= load(gain + j);
            store(out + i, a * load(turn + i) - b * load(turn + j));
            store(out + j, b * load(turn + i) + a * load(turn + j));
        }
    }
}

// Overwrites `d`, the gradient of what `prepare` made.
static void prepare_backward(real* d_qkv, float* d_gain, float* d, const Heads h, i64 at,
                             i64 position, i64 count, const float* gain, float factor) {
    i64 half = h.width / 2;
    float scales[PANEL], radials[PANEL];
    for (i64 t = 0; t < count; t++)
        scales[t] = gain ? inverse_rms(h.qkv + at + t * h.stride(), h.width, h.eps) : 1;
    for (i64 t = 0; t < count; t++) {
        const real* x = h.qkv + at + t * h.stride();
        const float* turn = h.turns + (position + t) * h.width;
        float *own = d + t * h.width, scale = scales[t] * factor;
        vec along = {};
        for (i64 i = 0, j = half; i < half; i += LANES, j += LANES) {
            vec a = (load(own + i) * load(turn + i) + load(own + j) * load(turn + j)) * scale;
            vec b = (load(own + j) * load(turn + i) - load(own + i) * load(turn + j)) * scale;
            if (gain) {
                store(d_gain + i, load(d_gain + i) + a * load(x + i));
                store(d_gain + j, load(d_gain + j) + b * load(x + j));
                a *= load(gain + i), b *= load(gain + j);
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

static void prepare_keys(real* keys, const Heads& h, i64 at) {
    for (i64 t = 0; t < h.length; t += PANEL)
        prepare(keys + t * h.width, h, at + t * h.stride(), t, least(PANEL, h.length - t),
                h.k_gain, 1);
    clear(keys + h.length * h.width, (h.padded() - h.length) * h.width);
}

static void prepare_queries(real* queries, const Heads& h, i64 at, i64 position, i64 count) {
    prepare(queries, h, at, position, count, h.q_gain, h.q_scale());
    clear(queries + count * h.width, (PANEL - count) * h.width);
}

// Copy `count` strided rows side by side, with zeros after them up to `padded`.
static void gather(real* to, const real* from, i64 stride, i64 count, i64 padded, i64 width) {
    for (i64 t = 0; t < count; t++)
        for (i64 i = 0; i < width; i += LANES * PER_WORD)
            write(to + t * width + i, read<vec>(from + t * stride + i));
    clear(to + count * width, (padded - count) * width);
}

// In the square of scores where keys and queries are the same tokens, hide each query's future.
static void hide_future(float* scores) {
    for (u32 key = 0; key < PANEL; key++)
        for (u32 query = 0; query < PANEL; query += LANES, scores += LANES)
            store(scores, lane_numbers() + query < key ? splat(-INF) : load(scores));
}

// `log_totals[batch][heads][padded]` receives the logarithm of each softmax's denominator.
KERNEL attention(real* out, float* log_totals, const Heads& given) {
    const Heads h = given;
    i64 width = h.width, padded = h.padded(), depth = width / PER_WORD;
    PARALLEL {
        Scratch<real> keys(padded * width), queries(PANEL * width);
        Scratch<word> values(padded * depth), q_panel(PANEL * depth), weights(padded * PANEL);
        Scratch<float> scores(padded * PANEL), mixed(PANEL * width);
        SHARED_LOOP for (i64 task = 0; task < h.batch * h.kv_heads; task++) {
            i64 row = task / h.kv_heads, kv = task % h.kv_heads;
            prepare_keys(keys, h, h.k_at(row, kv));
            pack_rows(values, h.qkv + h.v_at(row, kv), h.stride(), h.length, width,
                      padded / PER_WORD);
            for (i64 head = kv * h.group(); head < (kv + 1) * h.group(); head++)
                for (i64 first = 0; first < h.length; first += PANEL) {
                    i64 count = least(PANEL, h.length - first), seen = first + PANEL;
                    prepare_queries(queries, h, h.q_at(row, first, head), first, count);
                    pack_columns(q_panel, queries, width);
                    product<float>(scores, PANEL, seen, by_rows(keys, width), {q_panel, PANEL, depth});
                    hide_future(scores + first * PANEL);

                    float tops[PANEL], totals[PANEL];
                    for (i64 lane = 0; lane < PANEL; lane += LANES) {
                        vec top = splat(-INF), total = {}, pair[PER_WORD];
                        for (i64 key = 0; key < seen; key++)
                            top = larger(top, load(scores + key * PANEL + lane));
                        for (i64 key = 0; key < seen; key += PER_WORD) {
                            UNROLLED for (int i = 0; i < PER_WORD; i++)
                                total += pair[i] =
                                    exp_negative(load(scores + (key + i) * PANEL + lane) - top);
                            store(weights + key / PER_WORD * PANEL + lane, join(pair));
                        }
                        store(tops + lane, top), store(totals + lane, total);
                    }

                    product<float>(mixed, width, PANEL, transposed(weights),
                                   {values, width, seen / PER_WORD, padded / PER_WORD});
                    float* log_total = log_totals + (row * h.heads + head) * padded + first;
                    for (i64 t = 0; t < PANEL; t++) log_total[t] = tops[t] + __builtin_logf(totals[t]);
                    for (i64 t = 0; t < count; t++)
                        for (i64 i = 0; i < width; i += LANES)
                            store(out + h.out_at(row, first + t, head) + i,
                                  load(mixed + t * width + i) * (1 / totals[t]));
                }
        }
    }
}

// The gradients of the gains are null without QK-norm.
KERNEL attention_backward(real* d_qkv, float* d_q_gain, float* d_k_gain, const real* d_out,
                          const real* out, const float* log_totals, const Heads& given) {
    const Heads h = given;
    i64 width = h.width, padded = h.padded(), depth = width / PER_WORD;
    constexpr i64 SQUARE = PANEL * PANEL, SIDE = PANEL / PER_WORD;
    i64 tasks = h.batch * h.kv_heads;
    Scratch<float> d_q_shares(tasks * width), d_k_shares(tasks * width);
    PARALLEL {
        Scratch<real> keys(padded * width), values(padded * width);
        Scratch<real> queries(PANEL * width), d_mixed(PANEL * width), weights(SQUARE), d_scores(SQUARE);
        Scratch<word> key_rows(padded * depth), d_score_panel(padded * SIDE);
        Scratch<word> q_rows(PANEL * depth), q_panel(PANEL * depth);
        Scratch<word> d_mixed_rows(PANEL * depth), d_mixed_panel(PANEL * depth);
        Scratch<float> d_keys(padded * width), d_values(padded * width), d_queries(PANEL * width);
        Scratch<float> scores(SQUARE), d_weights(SQUARE);
        SHARED_LOOP for (i64 task = 0; task < tasks; task++) {
            i64 row = task / h.kv_heads, kv = task % h.kv_heads;
            float *d_q_share = d_q_shares + task * width, *d_k_share = d_k_shares + task * width;
            clear(d_q_share, width), clear(d_k_share, width);
            prepare_keys(keys, h, h.k_at(row, kv));
            pack_rows<real>(key_rows, keys, width, padded, width, padded / PER_WORD);
            gather(values, h.qkv + h.v_at(row, kv), h.stride(), h.length, padded, width);
            clear<float>(d_keys, padded * width), clear<float>(d_values, padded * width);

            for (i64 head = kv * h.group(); head < (kv + 1) * h.group(); head++)
                for (i64 first = 0; first < h.length; first += PANEL) {
                    i64 count = least(PANEL, h.length - first), q_at = h.q_at(row, first, head);
                    const float* log_total = log_totals + (row * h.heads + head) * padded + first;
                    prepare_queries(queries, h, q_at, first, count);
                    gather(d_mixed, d_out + h.out_at(row, first, head), h.heads * width, count,
                           PANEL, width);
                    pack_columns(q_panel, queries, width), pack_columns(d_mixed_panel, d_mixed, width);
                    pack_rows<real>(q_rows, queries, width, PANEL, width, SIDE);
                    pack_rows<real>(d_mixed_rows, d_mixed, width, PANEL, width, SIDE);
                    float means[PANEL] = {};
                    for (i64 t = 0; t < count; t++)
                        means[t] = dot(d_mixed + t * width, out + h.out_at(row, first + t, head), width);

                    for (i64 key = 0; key <= first; key += PANEL) {
                        product<float>(scores, PANEL, PANEL, by_rows(keys + key * width, width),
                                       {q_panel, PANEL, depth});
                        product<float>(d_weights, PANEL, PANEL, by_rows(values + key * width, width),
                                       {d_mixed_panel, PANEL, depth});
                        if (key == first) hide_future(scores);
                        for (i64 at = 0; at < SQUARE; at += LANES) {
                            i64 lane = at & (PANEL - 1);
                            vec weight = exp_negative(load(scores + at) - load(log_total + lane));
                            store(weights + at, weight);
                            store(d_scores + at, weight * (load(d_weights + at) - load(means + lane)));
                        }
                        pack_rows<real>(d_score_panel + key * SIDE, d_scores, PANEL, PANEL, PANEL, SIDE);
                        product(d_values + key * width, width, PANEL, by_rows(weights, PANEL),
                                {d_mixed_rows, width, SIDE}, true);
                        product(d_keys + key * width, width, PANEL, by_rows(d_scores, PANEL),
                                {q_rows, width, SIDE}, true);
                    }
                    product<float>(d_queries, width, PANEL, transposed(d_score_panel),
                                   {key_rows, width, (first + PANEL) / PER_WORD, padded / PER_WORD});
                    prepare_backward(d_qkv, d_q_share, d_queries, h, q_at, first, count, h.q_gain,
                                     h.q_scale());
                }

            for (i64 t = 0; t < h.length; t += PANEL)
                prepare_backward(d_qkv, d_k_share, d_keys + t * width, h, h.k_at(row, kv) + t * h.stride(),
                                 t, least(PANEL, h.length - t), h.k_gain, 1);
            for (i64 t = 0; t < h.length; t++)
                for (i64 i = 0; i < width; i += LANES)
                    store(d_qkv + h.v_at(row, kv) + t * h.stride() + i, load(d_values + t * width + i));
        }
    }
    if (!d_q_gain) return;
    sum_rows(d_q_gain, d_q_shares, tasks, width), sum_rows(d_k_gain, d_k_shares, tasks, width);
}
