// These kernels run a whole decoder `Block` in one call. This spares small models Python's
// overhead, and lets each band (run of consecutive tokens) pass through many steps while in cache.
#pragma once
#include "attention.h"
#include "attention_backward.h"
#include "decoding.h"
#include "rows.h"

// Each struct has a twin of the same name in Python.
struct Sizes {
    i64 width, ffn_width;
    Dropout attention_dropout, ffn_dropout;
};
struct BlockWeights {
    float *attention_norm, *qkv, *q_norm, *k_norm, *attention_out, *ffn_norm, *gate_up, *ffn_out;
};
struct Activations {
    real *attention_in, *qkv, *mixed, *ffn_in, *gate_up, *gated;
    float *middle, *log_totals;
};
struct Gradients {
    real *qkv, *mixed, *attention_branch, *gate_up, *ffn_branch;
};

// One packed matrix, which maps `inputs` features to `outputs`.
struct Map {
    word* panels;
    i64 inputs, outputs;

    word* end() const { return panels + inputs * outputs / PER_WORD; }
    void forward(real* out, const real* x, i64 rows) const {
        multiply(out, x, panels, rows, inputs, outputs);
    }
    void backward(real* d_x, const real* d_out, i64 rows) const {
        multiply(d_x, d_out, panels, rows, outputs, inputs);
    }
    void weight_gradient(float* d_weight, const real* d_out, const real* x, i64 rows) const {
        multiply_transposed(d_weight, d_out, x, rows, outputs, inputs, false);
    }
    void fill(const float* weight, bool backward) const {
        if (backward) pack(panels, weight, outputs, inputs, false);
        else pack(panels, weight, inputs, outputs, true);
    }
};

// The block's matrices, one after another in the same buffer.
struct Maps {
    Map qkv, attention_out, gate_up, ffn_out;

    Maps(word* panels, const Sizes& s, const Heads& h)
        : qkv{panels, s.width, h.stride()},
          attention_out{qkv.end(), h.heads * h.width, s.width},
          gate_up{attention_out.end(), s.width, 2 * s.ffn_width},
          ffn_out{gate_up.end(), s.ffn_width, s.width} {}
};

KERNEL pack_block(word* panels, const BlockWeights& w, const Sizes& s, const Heads& h,
                  i64 backward) {
    Maps maps(panels, s, h);
    maps.qkv.fill(w.qkv, backward);
    maps.attention_out.fill(w.attention_out, backward);
    maps.gate_up.fill(w.gate_up, backward);
    maps.ffn_out.fill(w.ffn_out, backward);
}

// With too few tokens to give each thread its bands, the threads share every step instead.
template <class F> INLINE void each_band(i64 tokens, const F& visit) {
    i64 size = tokens < 16 * TASK * threads ? TASK : 2 * TASK;
    if (tokens < 2 * TASK * threads) size = most(tokens, 1);
    each_task(ceil_div(tokens, size),
              [&](i64 band) { visit(band * size, least(size, tokens - band * size)); });
}

// `past` is null unless decoding.
KERNEL block(float* out, const float* x, word* panels, const BlockWeights& w, const Activations& a,
             const Sizes& s, const Heads& h, const Past* past) {
    Maps maps(panels, s, h);
    i64 tokens = h.batch * h.length, width = s.width, ffn = s.ffn_width;

    each_band(tokens, [&](i64 first, i64 rows) {
        i64 at = first * width;
        norm(a.attention_in + at, x + at, w.attention_norm, rows, width, h.eps);
        maps.qkv.forward(a.qkv + first * h.stride(), a.attention_in + at, rows);
    });

    if (past) attention_cached(a.mixed, *past, h);
    else attention(a.mixed, a.log_totals, h);

    each_band(tokens, [&](i64 first, i64 rows) {
        i64 at = first * width;
        real *gate_up = a.gate_up + first * 2 * ffn, *gated = a.gated + first * ffn;
        Scratch<real> branch(rows * width);
        maps.attention_out.forward(branch, a.mixed + first * h.heads * h.width, rows);
        add_branch(a.middle + at, x + at, branch, rows, width, s.attention_dropout.from(at));

        norm(a.ffn_in + at, a.middle + at, w.ffn_norm, rows, width, h.eps);
        maps.gate_up.forward(gate_up, a.ffn_in + at, rows);
        swiglu(gated, gate_up, rows, ffn);
        maps.ffn_out.forward(branch, gated, rows);
        add_branch(out + at, a.middle + at, branch, rows, width, s.ffn_dropout.from(at));
    });
}

// `d` is working memory, and `d_w` receives the gradients of the weights.
KERNEL block_backward(float* d_x, const BlockWeights& d_w, const Gradients& d, const float* d_out,
                      const float* x, word* panels, const BlockWeights& w, const Activations& a,
                      const Sizes& s, const Heads& h) {
    Maps maps(panels, s, h);
    i64 tokens = h.batch * h.length, width = s.width, ffn = s.ffn_width;
    i64 tasks = ceil_div(tokens, TASK);
    Scratch<float> d_norms(tasks * width);

    each_band(tokens, [&](i64 first, i64 rows) {
        i64 at = first * width;
        real* d_gate_up = d.gate_up + first * 2 * ffn;
        Scratch<real> d_gated(rows * ffn), d_normed(rows * width);
        add_branch_backward(d.ffn_branch + at, d_out + at, rows, width, s.ffn_dropout.from(at));
        maps.ffn_out.backward(d_gated, d.ffn_branch + at, rows);
        swiglu_backward(d_gate_up, d_gated, a.gate_up + first * 2 * ffn, rows, ffn);
        maps.gate_up.backward(d_normed, d_gate_up, rows);
        norm_backward(d_x + at, d_norms + first / TASK * width, d_normed, d_out + at,
                      a.middle + at, w.ffn_norm, rows, width, h.eps);

        real* d_branch = d.attention_branch + at;
        add_branch_backward(d_branch, d_x + at, rows, width, s.attention_dropout.from(at));
        maps.attention_out.backward(d.mixed + first * h.heads * h.width, d_branch, rows);
    });
    sum_rows(d_w.ffn_norm, d_norms, tasks, width);
    maps.gate_up.weight_gradient(d_w.gate_up, d.gate_up, a.ffn_in, tokens);
    maps.ffn_out.weight_gradient(d_w.ffn_out, d.ffn_branch, a.gated, tokens);
    maps.attention_out.weight_gradient(d_w.attention_out, d.attention_branch, a.mixed, tokens);

    attention_backward(d.qkv, d_w.q_norm, d_w.k_norm, d.mixed, a.mixed, a.log_totals, h);

    each_band(tokens, [&](i64 first, i64 rows) {
        i64 at = first * width;
        Scratch<real> d_normed(rows * width);
        maps.qkv.backward(d_normed, d.qkv + first * h.stride(), rows);
        norm_backward(d_x + at, d_norms + first / TASK * width, d_normed, d_x + at, x + at,
                      w.attention_norm, rows, width, h.eps);
    });
    sum_rows(d_w.attention_norm, d_norms, tasks, width);
    maps.qkv.weight_gradient(d_w.qkv, d.qkv, a.attention_in, tokens);
}
