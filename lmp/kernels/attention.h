// Self-attention, with any QK-norm and rotary positions applied as queries and keys are read.
// Queries go PANEL at a time, and scores are held as [key][query], so that each query has a vector
// lane to itself and softmax never adds across lanes.
#pragma once
#include "matmul.h"

struct Rotation {
    vec cos, sin;
};

// The layout of qkv[batch][length][heads + 2 kv_heads][width], and how its heads are prepared.
struct Heads {
    const real* qkv;
    const float *q_norm, *k_norm;  // Both null without QK-norm.
    const float* rope;             // [position][width]: cosines, then sines. Null without RoPE.
    const i64* lengths;            // The number of keys in each sequence. Null if causal.
    i64 batch, length, heads, kv_heads, width;
    float eps;

    i64 stride() const { return (heads + 2 * kv_heads) * width; }
    i64 group() const { return heads / kv_heads; }
    i64 padded() const { return ceil_div(length, PANEL) * PANEL; }
    // The keys, in whole panels, that the PANEL queries from position `first` on have to read.
    i64 seen(i64 row, i64 first) const {
        return lengths ? ceil_div(lengths[row], PANEL) * PANEL : first + PANEL;
    }
    float q_scale() const { return 1 / __builtin_sqrtf(width); }
    Rotation rotation(i64 position, i64 i) const {
        if (!rope) return {splat(1), vec{}};
        return {load(rope + position * width + i), load(rope + position * width + width / 2 + i)};
    }
    i64 token(i64 row, i64 t) const { return row * length + t; }
    i64 q_at(i64 row, i64 t, i64 head) const { return token(row, t) * stride() + head * width; }
    i64 k_at(i64 row, i64 head) const { return q_at(row, 0, heads + head); }
    i64 v_at(i64 row, i64 head) const { return k_at(row, kv_heads + head); }
    i64 out_at(i64 row, i64 t, i64 head) const { return (token(row, t) * heads + head) * width; }
    i64 totals_at(i64 row, i64 head) const { return (row * heads + head) * padded(); }
};

// A head's rows lie too far apart for the CPU to fetch those of the next panel by itself.
INLINE void prefetch_next_panel(const real* row, i64 stride, i64 width) {
    for (i64 i = 0; i < width; i += LANES * PER_WORD) __builtin_prefetch(row + PANEL * stride + i);
}

// Normalise, rotate and scale one head of up to PANEL tokens, of which the first is at `position`.
static void prepare(real* out, const Heads h, i64 at, i64 position, i64 count, const float* norm,
                    float factor) {
    i64 half = h.width / 2;
    float scales[PANEL];
    for (i64 t = 0; t < count; t++)
        scales[t] = norm ? inverse_rms(h.qkv + at + t * h.stride(), h.width, h.eps) : 1;
    for (i64 t = 0; t < count; t++, out += h.width) {
        const real* x = h.qkv + at + t * h.stride();
        float scale = scales[t] * factor;
        prefetch_next_panel(x, h.stride(), h.width);
        for (i64 i = 0, j = half; i < half; i += LANES, j += LANES) {
            vec a = load(x + i) * scale, b = load(x + j) * scale;
            if (norm) a *= load(norm + i), b *= load(norm + j);
            auto [cos, sin] = h.rotation(position + t, i);
            store(out + i, a * cos - b * sin), store(out + j, b * cos + a * sin);
        }
    }
}

static void prepare_keys(real* keys, const Heads& h, i64 at) {
    for (i64 t = 0; t < h.length; t += PANEL)
        prepare(keys + t * h.width, h, at + t * h.stride(), t, least(PANEL, h.length - t),
                h.k_norm, 1);
    clear(keys + h.length * h.width, (h.padded() - h.length) * h.width);
}

static void prepare_queries(real* queries, const Heads& h, i64 at, i64 position, i64 count) {
    prepare(queries, h, at, position, count, h.q_norm, h.q_scale());
    clear(queries + count * h.width, (PANEL - count) * h.width);
}

// Copy `count` strided rows side by side, with zeros after them up to `padded`.
static void gather(real* to, const real* from, i64 stride, i64 count, i64 padded, i64 width) {
    for (i64 t = 0; t < count; t++) {
        prefetch_next_panel(from + t * stride, stride, width);
        for (i64 i = 0; i < width; i += LANES * PER_WORD)
            write(to + t * width + i, read<vec>(from + t * stride + i));
    }
    clear(to + count * width, (padded - count) * width);
}

// In the last tile of scores that these queries read, mask the padding or the future keys.
static void hide_unseen(float* scores, const Heads& h, i64 row) {
    u32 real_keys = h.lengths ? (h.lengths[row] - 1) % PANEL + 1 : 0;
    for (u32 key = real_keys; key < PANEL; key++)
        for (u32 query = 0; query < PANEL; query += LANES) {
            float* own = scores + key * PANEL + query;
            u32 first_to_see = h.lengths ? PANEL : key;
            store(own, lane_numbers() + query < first_to_see ? splat(-INF) : load(own));
        }
}

// Write each query's softmax weights as a panel, not yet divided by their `totals`.
static void exponentiate(word* weights, float* tops, float* totals, const float* scores, i64 keys) {
    for (i64 lane = 0; lane < PANEL; lane += LANES) {
        vec top = splat(-INF), total = {}, pair[PER_WORD];
        for (i64 key = 0; key < keys; key++) top = larger(top, load(scores + key * PANEL + lane));
        for (i64 key = 0; key < keys; key += PER_WORD) {
            UNROLLED for (int i = 0; i < PER_WORD; i++)
                total += pair[i] = exp_negative(load(scores + (key + i) * PANEL + lane) - top);
            store(weights + key / PER_WORD * PANEL + lane, join(pair));
        }
        store(tops + lane, top), store(totals + lane, total);
    }
}

// One thread's working memory. It takes one key-value head of one sequence at a time.
struct Forward {
    const Heads h;
    const i64 width = h.width, padded = h.padded(), depth = width / PER_WORD;
    Scratch<real> keys{padded * width}, queries{PANEL * width};
    Scratch<word> values{padded * depth}, q_panel{PANEL * depth}, weights{padded * PANEL};
    Scratch<float> scores{padded * PANEL}, mixed{PANEL * width};

    void start(i64 row, i64 kv) {
        prepare_keys(keys, h, h.k_at(row, kv));
        pack_rows(values, h.qkv + h.v_at(row, kv), h.stride(), h.length, width, padded / PER_WORD);
    }

    // Compute attention for the PANEL queries from position `first` on.
    void attend(real* out, float* log_totals, i64 row, i64 head, i64 first) {
        i64 count = least(PANEL, h.length - first), seen = h.seen(row, first);
        prepare_queries(queries, h, h.q_at(row, first, head), first, count);
        pack_columns<real>(q_panel, queries, width);
        product<float>(scores, PANEL, seen, by_rows(keys, width), {q_panel, PANEL, depth});
        hide_unseen(scores + (seen - PANEL) * PANEL, h, row);

        float tops[PANEL], totals[PANEL], *log_total = log_totals + h.totals_at(row, head) + first;
        exponentiate(weights, tops, totals, scores, seen);
        for (i64 t = 0; t < PANEL; t++) log_total[t] = tops[t] + __builtin_logf(totals[t]);

        product<float>(mixed, width, PANEL, transposed(weights),
                       {values, width, seen / PER_WORD, padded / PER_WORD});
        for (i64 t = 0; t < count; t++)
            copy(out + h.out_at(row, first + t, head), mixed + t * width, width, 1 / totals[t]);
    }
};

// `log_totals[batch][heads][padded]` receives the logarithm of each softmax's denominator.
KERNEL attention(real* out, float* log_totals, const Heads& h) {
    share_tasks(h.batch * h.kv_heads, [&](Queue& queue) {
        Forward work{h};
        EACH_TAKEN(task, queue) {
            i64 row = task / h.kv_heads, kv = task % h.kv_heads;
            work.start(row, kv);
            for (i64 head = kv * h.group(); head < (kv + 1) * h.group(); head++)
                for (i64 first = 0; first < h.length; first += PANEL)
                    work.attend(out, log_totals, row, head, first);
        }
    });
}
