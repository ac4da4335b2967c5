// These kernels treat each token (one matrix row) by itself. Every width is a multiple of LANES.
#pragma once
#include "threads.h"

// One task takes this many rows. Sums over rows are kept per task, so that their order is fixed.
constexpr i64 TASK = 64;

static void sum_rows(float* total, const float* parts, i64 rows, i64 width) {
    clear(total, width);
    for (i64 row = 0; row < rows; row++, parts += width)
        for (i64 i = 0; i < width; i += LANES) store(total + i, load(total + i) + load(parts + i));
}

template <class F> INLINE void each_row(i64 rows, F visit) {
    each_task(ceil_div(rows, TASK), [=](i64 task) {
        for (i64 row = task * TASK; row < least((task + 1) * TASK, rows); row++) visit(row);
    });
}

// A bias's gradient is the sum of its output's gradient over all rows.
KERNEL bias_gradient(float* d_bias, const real* d_out, i64 rows, i64 width) {
    i64 tasks = ceil_div(rows, TASK);
    Scratch<float> shares(tasks * width);
    each_row(rows, [=, all = (float*)shares](i64 row) {
        float* share = all + row / TASK * width;
        if (row % TASK == 0) clear(share, width);
        for (i64 i = 0; i < width; i += LANES)
            store(share + i, load(share + i) + load(d_out + row * width + i));
    });
    sum_rows(d_bias, shares, tasks, width);
}

KERNEL norm(real* out, const float* x, const float* weight, i64 rows, i64 width, float eps) {
    each_row(rows, [=](i64 row) {
        i64 at = row * width;
        float scale = inverse_rms(x + at, width, eps);
        for (i64 i = 0; i < width; i += LANES)
            store(out + at + i, load(x + at + i) * scale * load(weight + i));
    });
}

// `d_skip`, if there is one, is the gradient that reaches x by the residual connection.
KERNEL norm_backward(float* d_x, float* d_norms, const real* d_out, const float* d_skip,
                     const float* x, const float* weight, i64 rows, i64 width, float eps) {
    each_row(rows, [=](i64 row) {
        i64 at = row * width;
        float scale = inverse_rms(x + at, width, eps), *d_norm = d_norms + row / TASK * width;
        if (row % TASK == 0) clear(d_norm, width);
        vec along = {};
        for (i64 i = 0; i < width; i += LANES) {
            vec both = load(d_out + at + i) * load(x + at + i);
            along += both * load(weight + i);
            store(d_norm + i, load(d_norm + i) + both * scale);
        }
        float radial = sum(along) * scale * scale * (1.f / width);
        for (i64 i = 0; i < width; i += LANES) {
            vec d = (load(d_out + at + i) * load(weight + i) - load(x + at + i) * radial) * scale;
            store(d_x + at + i, d_skip ? d + load(d_skip + at + i) : d);
        }
    });
}

INLINE vec sigmoid(vec x) {
    vec small = exp_negative((vec)((uvec)x | 0x80000000));
    return (x < 0 ? small : splat(1)) / (1 + small);
}

KERNEL swiglu(real* out, const real* gate_up, i64 rows, i64 width) {
    each_row(rows, [=](i64 row) {
        const real* gates = gate_up + 2 * row * width;
        for (i64 i = 0; i < width; i += LANES) {
            vec gate = load(gates + i);
            store(out + row * width + i, gate * sigmoid(gate) * load(gates + width + i));
        }
    });
}

KERNEL swiglu_backward(real* d_gate_up, const real* d_out, const real* gate_up, i64 rows,
                       i64 width) {
    each_row(rows, [=](i64 row) {
        for (i64 i = 0, at = 2 * row * width; i < width; i += LANES, at += LANES) {
            vec gate = load(gate_up + at), up = load(gate_up + at + width), open = sigmoid(gate);
            vec d = load(d_out + row * width + i) * open;
            store(d_gate_up + at, d * up * (1 + gate * (1 - open)));
            store(d_gate_up + at + width, d * gate);
        }
    });
}

// The standard normal distribution at x, by Abramowitz and Stegun's formula 7.1.26 for erf.
struct Normal {
    vec below, density;

    explicit Normal(vec x) {
        vec size = (vec)((uvec)x & 0x7fffffff), bell = exp_negative(x * x * -0.5f);
        vec t = 1 / (1 + size * (0.3275911f * 0.70710678f));
        vec series = ((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
        vec tail = (series * t + 0.254829592f) * t * bell * 0.5f;
        below = x < 0 ? tail : 1 - tail, density = bell * 0.39894228f;
    }
};

KERNEL gelu(real* out, const real* x, i64 rows, i64 width) {
    each_row(rows, [=](i64 row) {
        for (i64 at = row * width; at < (row + 1) * width; at += LANES)
            store(out + at, load(x + at) * Normal(load(x + at)).below);
    });
}

KERNEL gelu_backward(real* d_x, const real* d_out, const real* x, i64 rows, i64 width) {
    each_row(rows, [=](i64 row) {
        for (i64 at = row * width; at < (row + 1) * width; at += LANES) {
            Normal normal(load(x + at));
            store(d_x + at, load(d_out + at) * (normal.below + load(x + at) * normal.density));
        }
    });
}

// The mask is a hash of the position, so the backward pass needs no copy of it.
struct Dropout {
    u32 offset, key;
    float rate;

    // The same mask, for a part of the tensor that starts at `position`.
    Dropout from(i64 position) const { return {offset + u32(position), key, rate}; }

    vec operator()(vec x, i64 position) const {
        if (rate == 0) return x;
        uvec hash = (lane_numbers() + u32(position) + offset) * 0x9e3779b1;
        hash = (hash ^ hash >> 16 ^ key) * 0x85ebca6b;
        hash = (hash ^ hash >> 13) * 0xc2b2ae35;
        return x * (hash >> 8 < u32(rate * 0x1p24f) ? vec{} : splat(1 / (1 - rate)));
    }
};

// Without x, this is dropout alone.
KERNEL add_branch(float* out, const float* x, const real* branch, i64 rows, i64 width,
                  const Dropout& dropout) {
    each_row(rows, [=](i64 row) {
        for (i64 at = row * width; at < (row + 1) * width; at += LANES)
            store(out + at, (x ? load(x + at) : vec{}) + dropout(load(branch + at), at));
    });
}

KERNEL add_branch_backward(real* d_branch, const float* d_out, i64 rows, i64 width,
                           const Dropout& dropout) {
    each_row(rows, [=](i64 row) {
        for (i64 at = row * width; at < (row + 1) * width; at += LANES)
            store(d_branch + at, dropout(load(d_out + at), at));
    });
}

KERNEL embed(float* out, const float* weight, const i64* ids, i64 rows, i64 width,
             const Dropout& dropout) {
    each_row(rows, [=](i64 row) {
        for (i64 i = 0, at = row * width; i < width; i += LANES, at += LANES)
            store(out + at, dropout(load(weight + ids[row] * width + i), at));
    });
}

// Each thread owns some rows of the embedding's gradient, which must start at zero.
KERNEL embed_backward(float* d_weight, const float* d_out, const i64* ids, i64 rows, i64 width,
                      const Dropout& dropout) {
    each_task(threads, [=, owners = threads](i64 owner) {
        for (i64 row = 0; row < rows; row++) {
            if (ids[row] % owners != owner) continue;
            float* to = d_weight + ids[row] * width;
            for (i64 i = 0, at = row * width; i < width; i += LANES, at += LANES)
                store(to + i, load(to + i) + dropout(load(d_out + at), at));
        }
    });
}

// Find each row's loss, and replace its logits by their gradient. Negative targets are ignored.
KERNEL cross_entropy(float* losses, real* logits, const i64* targets, i64 rows, i64 width,
                     i64 vocab_size) {
    share_tasks(rows, [=](Queue& queue) {
        Scratch<float> scores(width);
        EACH_TAKEN(row, queue) {
            real* own = logits + row * width;
            i64 target = targets[row];
            if (target < 0) {
                losses[row] = 0;
                clear(own, width);
                continue;
            }
            vec tops = splat(-INF), totals = {};
            for (i64 i = 0; i < width; i += LANES) {
                vec score = load(own + i);
                if (i + LANES > vocab_size)
                    score = lane_numbers() + u32(i) < u32(vocab_size) ? score : splat(-INF);
                store(scores + i, score);
                tops = larger(tops, score);
            }
            float top = largest(tops), wanted = scores[target] - top;
            for (i64 i = 0; i < width; i += LANES) {
                vec weight = exp_negative(load(scores + i) - top);
                store(scores + i, weight);
                totals += weight;
            }
            float total = sum(totals), share = 1 / total;
            losses[row] = __builtin_logf(total) - wanted;
            scores[target] -= total;
            for (i64 i = 0; i < width; i += LANES) store(own + i, load(scores + i) * share);
        }
    });
}

// Apply one step of RMSprop to the rows `ids` of a table. Each row has one second moment, which the
// caller has decayed already, and to which `share` of its gradient's mean square is added here.
KERNEL row_rmsprop(float* weight, float* variances, const float* gradient, const i64* ids, i64 rows,
                   i64 width, float lr, float share, float eps) {
    each_row(rows, [=](i64 row) {
        const float* own = gradient + row * width;
        float variance = variances[ids[row]] += share * dot(own, own, width) / width;
        float scale = lr / (__builtin_sqrtf(variance) + eps), *to = weight + ids[row] * width;
        for (i64 i = 0; i < width; i += LANES) store(to + i, load(to + i) - load(own + i) * scale);
    });
}
