// The sampled softmax scores each position's target against the candidates of its sequence.
#pragma once
#include "matmul.h"
#include "rows.h"

// Replace the logits of one position's candidates by their softmax weights. A candidate that is the
// target gets none. `error` receives the gradient of the target's logit, and the result is an
// estimate of the full loss.
static float sampled_softmax(real* logits, float* error, float* scores, const u32* candidates,
                             i64 count, u32 target, float logit, float offset) {
    vec tops = splat(logit + offset), totals = {};
    for (i64 i = 0; i < count; i += LANES) {
        vec score = read<uvec>(candidates + i) == target ? splat(-INF) : load(logits + i);
        store(scores + i, score);
        tops = larger(tops, score);
    }
    float top = largest(tops);
    for (i64 i = 0; i < count; i += LANES) {
        vec weight = exp_negative(load(scores + i) - top);
        store(scores + i, weight);
        totals += weight;
    }
    float others = sum(totals), total = others + __builtin_expf(logit + offset - top);
    *error = -others / total;
    copy<real>(logits, scores, count, 1 / total);
    return __builtin_logf(others + __builtin_expf(logit - top)) - (logit - top);
}

// `ids`, `offsets` and `d_rows` hold for each sequence first its `count` candidates, and then its
// `length` targets. An offset is added to its token's logit, and `d_rows` receives the gradient of
// that token's row of `head`. Negative targets are ignored.
KERNEL sampled_cross_entropy(float* losses, real* d_hidden, float* d_rows, const real* hidden,
                             const float* head, const i64* ids, const float* offsets, i64 batch,
                             i64 length, i64 count, i64 width) {
    constexpr i64 BAND = 128;
    each_task(batch, [=](i64 sequence) {
        i64 first = sequence * (count + length), words = count * width / PER_WORD;
        Scratch<word> to_logits(words), from_logits(words);
        Scratch<real> logits(BAND * count);
        Scratch<float> rows(count * width), scores(count), errors(BAND);
        Scratch<u32> candidates(count);
        for (i64 i = 0; i < count; i++) candidates[i] = ids[first + i];
        embed(rows, head, ids + first, count, width, {});
        pack(to_logits, rows, width, count, true);
        pack(from_logits, rows, count, width, false);

        for (i64 start = 0; start < length; start += BAND) {
            i64 height = least(BAND, length - start), token = sequence * length + start;
            i64 own = first + count + start;
            const real* x = hidden + token * width;
            auto target_row = [=](i64 t) { return head + most(ids[own + t], 0) * width; };
            multiply(logits, x, to_logits, height, width, count, offsets + first);
            for (i64 t = 0; t < height; t++) {
                float logit = dot(x + t * width, target_row(t), width);
                losses[token + t] = sampled_softmax(logits + t * count, errors + t, scores, candidates,
                                                    count, ids[own + t], logit, offsets[own + t]);
                if (ids[own + t] >= 0) continue;
                losses[token + t] = errors[t] = 0;
                clear(logits + t * count, count);
            }

            real* d_x = d_hidden + token * width;
            multiply(d_x, logits, from_logits, height, count, width);
            multiply_transposed(d_rows + first * width, logits, x, height, count, width, start);
            for (i64 t = 0; t < height; t++)
                for (i64 i = 0, at = t * width; i < width; i += LANES, at += LANES) {
                    store(d_x + at, load(d_x + at) + load(target_row(t) + i) * errors[t]);
                    store(d_rows + own * width + at, load(x + at) * errors[t]);
                }
        }
    });
}
