// Products with a frozen matrix, which stays in 16 bits, and with its low-rank adapter.
#pragma once
#include "matmul.h"

// An adapter adds low[rows][rank] × panels. Without one, the rank is 0.
struct Adapter {
    const real* low;
    const word* panels;
};

// A few rows read the matrix just once, so packing it would cost more than it saves.
static void multiply_few(float* sums, const real* x, const bf16* weights, i64 rows, i64 depth,
                         i64 width) {
    for (i64 column = 0; column < width; column += 4)
        for (i64 row = 0; row < rows; row++) {
            vec totals[4] = {};
            for (i64 k = 0; k < depth; k += LANES * PER_WORD) {
                vec own = words_at(x + row * depth + k);
                UNROLLED for (int i = 0; i < 4; i++) {
                    vec weight = words_at(weights + (column + i) * depth + k);
                    totals[i] = multiply_add(totals[i], own, weight);
                }
            }
            UNROLLED for (int i = 0; i < 4; i++) sums[row * width + column + i] += sum(totals[i]);
        }
}

// out[rows][columns] = x[rows][depth] × weights + bias + the adapter's product. The weights are
// [depth][columns], or [columns][depth] if `transposed`. Each task packs its part of them into its
// own cache, where a thousand rows use it, so no packed copy of the model takes memory.
KERNEL multiply_frozen(real* out, const real* x, const bf16* weights, i64 rows, i64 depth,
                       i64 columns, i64 transposed, const float* bias, const Adapter& adapter,
                       i64 rank) {
    constexpr i64 TASK_ROWS = 1024, TASK_COLUMNS = 192, SLICE_WORDS = 384, FEW_ROWS = 4;
    i64 words = depth / PER_WORD, panels = columns / PANEL, rank_words = rank / PER_WORD;
    i64 slice = ceil_div(words, ceil_div(words, SLICE_WORDS) * LANES) * LANES;
    i64 down = ceil_div(rows, TASK_ROWS), takers = free_threads();
    i64 across = least(panels, ceil_div(columns, TASK_COLUMNS * takers) * takers);
    share_tasks(down * across, [&](Queue& queue) {
        Scratch<word> packed(TASK_COLUMNS * slice);
        Scratch<float> sums(least(rows, TASK_ROWS) * TASK_COLUMNS);
        EACH_TAKEN(task, queue) {
            i64 row = rows * (task / across) / down, part = task % across;
            i64 height = rows * (task / across + 1) / down - row;
            i64 column = panels * part / across * PANEL;
            i64 width = panels * (part + 1) / across * PANEL - column;
            bool is_few = transposed && rows <= FEW_ROWS;
            if (is_few) {
                clear<float>(sums, height * width);
                multiply_few(sums, x, weights + column * depth, rows, depth, width);
            }
            for (i64 at = 0; at < words && !is_few; at += slice) {
                i64 count = least(slice, words - at), first = at * PER_WORD;
                if (transposed)
                    for (i64 i = 0; i < width; i += PANEL)
                        pack_columns(packed + i * count, weights + (column + i) * depth + first,
                                     count * PER_WORD, depth);
                else
                    pack_rows(packed, weights + first * columns + column, columns,
                              count * PER_WORD, width, count);
                Left left{(const word*)(x + row * depth) + at, words, 1};
                product<float>(sums, width, height, left, {packed, width, count}, at);
            }
            if (rank)
                product<float>(sums, width, height, by_rows(adapter.low + row * rank, rank),
                               {adapter.panels + column * rank_words, width, rank_words}, true);
            for (i64 i = 0; i < height; i++)
                for (i64 j = 0; j < width; j += LANES) {
                    vec total = load(sums + i * width + j);
                    store(out + (row + i) * columns + column + j,
                          bias ? total + load(bias + column + j) : total);
                }
        }
    });
}
